package toolwave

import (
	"os"
	"path/filepath"
	"testing"
)

// It makes no connection.
func TestTheLocalTokenAndPlaintextAreForLoopbackOnly(t *testing.T) {
	state := t.TempDir()
	t.Setenv("TOOLWAVE_STATE_DIR", state)
	if err := os.WriteFile(filepath.Join(state, "token"), []byte("secret\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for address, local := range map[string]bool{
		"": true, "localhost:1": true, "[::1]:1": true, "far.invalid:1": false, "localhost.invalid:1": false,
	} {
		c, err := newChannel(address, "dispatcher", Access{})
		if err != nil {
			t.Fatal(err)
		}
		headers, _ := c.GetRequestMetadata(t.Context())
		if (headers["authorization"] == "Bearer secret") != local || (c.tls == nil) != local {
			t.Errorf("%q gets %v, and TLS is %v", address, headers, c.tls != nil)
		}
	}
}
