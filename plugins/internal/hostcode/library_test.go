package hostcode

import (
	"testing"

	"github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/abi"
)

func TestTheCallMatchesTheHeader(t *testing.T) {
	var c abi.Checks
	c.Struct("bp_host_call", cCall{},
		"StructSize=struct_size State=state Stream=stream Args=args Sizes=sizes ArgCount=arg_count Device=device Message=message")
	c.Run(t, "#include <sdk/include/backplane_host.h>", "-I", testenv.Root())
}
