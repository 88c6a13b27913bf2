// Package plugin turns a backend into a plugin process. A host starts that process and sends it the program's calls,
// so a crash of the backend or of its driver does not end the program.
//
// A vendor builds an executable named backplane-NAME, whose main function calls [Serve].
//
// A program that links a backend can isolate it too, with no second executable. The program calls [ServeIfRequested]
// and passes the same backend to host.WithIsolated. The host then starts a copy of the program as the plugin.
package plugin
