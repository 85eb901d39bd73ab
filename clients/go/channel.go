package toolwave

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// DefaultAddress is where `toolwave serve` listens by default. An empty address stands for it.
const DefaultAddress = "127.0.0.1:7471"

const (
	// The most that one item may hold, leaving room for the message around it.
	maxPayloadBytes = 64<<20 - 64<<10
	// An answer repeats its request and adds results, and must never be refused after the calls ran.
	maxResponseBytes = 256 << 20
	windowBytes      = 8 << 20
	connectTimeout   = 10 * time.Second
	// Where a name has several addresses, each connection picks one at random.
	spread = `{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}`
)

// Access says how to reach a server. What is left unset comes from the environment.
type Access struct {
	// Token replaces TOOLWAVE_TOKEN. With neither, nor a certificate, loopback gets the token that
	// `toolwave serve` wrote to its state folder.
	Token string
	// TLS replaces TOOLWAVE_TLS_CA, TOOLWAVE_CLIENT_CERT and TOOLWAVE_CLIENT_KEY.
	TLS *tls.Config
	// Plaintext turns TLS off, which is otherwise on for every address but loopback.
	Plaintext bool
}

// A channel makes connections to one service, and explains their errors.
type channel struct {
	address  string
	service  string
	loopback bool
	token    string
	tls      *tls.Config
}

func newChannel(address, service string, access Access) (*channel, error) {
	address = cmp.Or(strings.TrimSpace(address), DefaultAddress)
	parts, err := url.Parse("//" + address)
	if err != nil || parts.Host != address || parts.Hostname() == "" || parts.Port() == "" {
		return nil, refuse(ErrInvalidSetting,
			"%q is not an address; write HOST:PORT, such as %s", address, DefaultAddress)
	}
	ip, _ := netip.ParseAddr(parts.Hostname())
	c := &channel{
		address:  net.JoinHostPort(parts.Hostname(), parts.Port()),
		service:  service,
		loopback: ip.IsLoopback() || strings.EqualFold(parts.Hostname(), "localhost"),
		token:    strings.TrimSpace(cmp.Or(access.Token, os.Getenv("TOOLWAVE_TOKEN"))),
		tls:      access.TLS,
	}
	if strings.ContainsFunc(c.token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, refuse(ErrUnauthenticated,
			"the token has characters that no token has; copy it again")
	}
	if c.tls == nil && !access.Plaintext {
		c.tls, err = tlsFromEnvironment(c.loopback)
	}
	return c, err
}

// A token crosses a network unencrypted only if the user has said so.
func tlsFromEnvironment(loopback bool) (*tls.Config, error) {
	ca := os.Getenv("TOOLWAVE_TLS_CA")
	cert, key := os.Getenv("TOOLWAVE_CLIENT_CERT"), os.Getenv("TOOLWAVE_CLIENT_KEY")
	plaintext := slices.Contains([]string{"1", "true"}, strings.ToLower(os.Getenv("TOOLWAVE_PLAINTEXT")))
	if ca+cert+key == "" && (loopback || plaintext) {
		return nil, nil
	}
	config := &tls.Config{}
	if ca != "" {
		data, err := os.ReadFile(ca)
		if err != nil {
			return nil, refuse(ErrInvalidSetting, "%v; check TOOLWAVE_TLS_CA", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(data) {
			return nil, refuse(ErrInvalidSetting,
				"%s is not in the PEM format; convert it with openssl", ca)
		}
	}
	if cert+key != "" {
		pair, err := tls.LoadX509KeyPair(cert, key)
		if err != nil {
			return nil, refuse(ErrInvalidSetting,
				"%v; TOOLWAVE_CLIENT_CERT and TOOLWAVE_CLIENT_KEY must both name PEM files", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

func (c *channel) dial() (*grpc.ClientConn, *Error) {
	transport := insecure.NewCredentials()
	if c.tls != nil {
		transport = credentials.NewTLS(c.tls)
	}
	retry := backoff.DefaultConfig
	retry.MaxDelay = 2 * time.Second
	conn, err := grpc.NewClient("dns:///"+c.address,
		grpc.WithTransportCredentials(transport),
		grpc.WithPerRPCCredentials(c),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: connectTimeout}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 15 * time.Second}),
		// A window that adapts costs the server a ping to answer for every message it sends.
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(spread),
	)
	if err != nil {
		return nil, refuse(ErrInvalidSetting, "cannot connect to %s: %v", c.address, err)
	}
	return conn, nil
}

// GetRequestMetadata reads the token file each time, since the server may start after its client.
func (c *channel) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token := c.token
	if token == "" && c.loopback && (c.tls == nil || len(c.tls.Certificates) == 0) {
		data, _ := os.ReadFile(filepath.Join(stateFolder(), "token"))
		token = strings.TrimSpace(string(data))
	}
	if token == "" {
		return nil, nil
	}
	return map[string]string{"authorization": "Bearer " + token}, nil
}

func (c *channel) RequireTransportSecurity() bool { return c.tls != nil }

func stateFolder() string {
	home, _ := os.UserHomeDir()
	chosen := os.Getenv("TOOLWAVE_STATE_DIR")
	if rest, found := strings.CutPrefix(chosen, "~/"); found {
		return filepath.Join(home, rest)
	}
	base := filepath.Join(home, ".local", "state")
	if runtime.GOOS == "darwin" {
		base = filepath.Join(home, "Library", "Application Support")
	}
	base = cmp.Or(os.Getenv("XDG_STATE_HOME"), base)
	return cmp.Or(chosen, filepath.Join(base, "toolwave"))
}

// explain turns a gRPC status into an error that says what to do.
func (c *channel) explain(err error) *Error {
	found := status.Convert(err)
	reason := ErrUnavailable
	switch found.Code() {
	case codes.ResourceExhausted:
		reason = ErrTooLarge
	case codes.Unimplemented:
		reason = ErrServerTooOld
	}
	for _, detail := range found.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "toolwave" {
			reason = Reason(info.Reason)
		}
	}
	switch reason {
	case ErrUnavailable:
		why := refuse(reason, "no %s answers at %s; check the address, or start one with "+
			"`toolwave serve` (%s)", c.service, c.address, found.Message())
		if c.tls != nil {
			why.Message += ". If it has no TLS, set TOOLWAVE_PLAINTEXT=1"
		}
		return why
	case ErrServerTooOld:
		return refuse(reason, "%s offers no %s, or an old one; upgrade it", c.address, c.service)
	case ErrUnauthenticated:
		return refuse(reason, "the %s at %s refused the token; set TOOLWAVE_TOKEN to the server's, "+
			"which by default is in the file `token` of its state folder", c.service, c.address)
	}
	return &Error{reason, found.Message()}
}

// explainFor leaves the end of the caller's own context as it is.
func (c *channel) explainFor(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(ctx.Err(), error(c.explain(err)))
}

func traceparent(ctx context.Context) string {
	headers := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, headers)
	return headers["traceparent"]
}
