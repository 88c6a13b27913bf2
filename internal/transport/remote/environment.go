package remote

import (
	"os"
	"slices"
	"strings"
)

// goPluginVariables are how a host tells its plugin of the connection. A host that is
// itself some program's plugin has them set for that other connection.
var goPluginVariables = []string{
	"PLUGIN_CLIENT_CERT", "PLUGIN_MULTIPLEX_GRPC", "PLUGIN_PROTOCOL_VERSIONS",
	"PLUGIN_MIN_PORT", "PLUGIN_MAX_PORT", "PLUGIN_UNIX_SOCKET_DIR", "PLUGIN_UNIX_SOCKET_GROUP",
}

func inheritedEnvironment() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(goPluginVariables, name)
	})
}
