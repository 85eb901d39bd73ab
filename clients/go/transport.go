package toolwave

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	pb "toolwave/toolwavepb"
)

var (
	modelPaths = []string{"/chat/completions", "/responses", "/messages", "/api/chat", "/api/generate"}
	// Such a request holds the conversation, so it needs the same rewrite, but it is no turn.
	asidePaths        = []string{"/messages/count_tokens", "/responses/input_tokens", "/responses/compact"}
	credentialHeaders = []string{"Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key"}
)

// Transport is an [http.RoundTripper] that checks each model call against its budget, compacts it
// where the route says so, and records the reply as it is read. Other requests pass through.
// A model call goes on whatever happens to the service.
type Transport struct {
	Budget *Budget
	// Base is [http.DefaultTransport] if nil.
	Base http.RoundTripper
	// Session names the conversation. If empty, it is known by its key, user texts and tool calls.
	Session string
	// Route names a route in the server's settings. If empty, it is the request's host.
	Route string
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	path := request.URL.Path
	aside := endsInAny(path, asidePaths)
	if t.Budget == nil || request.Method != http.MethodPost || request.Body == nil ||
		!(aside || endsInAny(strings.TrimRight(path, "/"), modelPaths)) {
		return t.base().RoundTrip(request)
	}
	original, err := io.ReadAll(request.Body)
	request.Body.Close()
	if err != nil {
		return nil, err
	}
	if len(original) > maxPayloadBytes {
		return t.send(request.Context(), request, original)
	}
	asked := &pb.ModelRequest{
		Session:          valid(t.Session),
		Route:            valid(cmp.Or(t.Route, request.URL.Scheme+"://"+request.URL.Host)),
		Path:             valid(path),
		Body:             original,
		CredentialDigest: credentialDigest(request.Header),
	}
	compacted := t.prepare(request, asked)

	start := time.Now()
	var response *http.Response
	if len(compacted) > 0 {
		response, err = t.send(request.Context(), request, compacted)
		if err == nil && slices.Contains([]int{400, 422}, response.StatusCode) {
			response.Body.Close()
			compacted, start = nil, time.Now()
		}
	}
	if len(compacted) == 0 {
		response, err = t.send(request.Context(), request, original)
	}
	if aside {
		return response, err
	}
	tap := &tap{budget: t.Budget, start: start, roomBytes: maxPayloadBytes - len(original)}
	tap.record = &pb.RecordRequestRequest{
		Request:      asked,
		Outcome:      &pb.RecordRequestRequest_Reply{Reply: replyOf(response)},
		Traceparent:  traceparent(request.Context()),
		SentOriginal: len(compacted) == 0,
	}
	if err != nil {
		tap.end()
		return nil, err
	}
	tap.body, response.Body = response.Body, tap
	return response, nil
}

func (t *Transport) prepare(request *http.Request, asked *pb.ModelRequest) []byte {
	// The caller's deadline is for its model call, which a slow summary must not use up.
	ctx, stop := withShare(request.Context(), 0.5)
	defer stop()
	return t.Budget.before(ctx, asked, func(body []byte, timeout time.Duration) *pb.RawReply {
		// What is left tells the service of a summary that timed out, so that it tries less often.
		ctx, stop := withShare(ctx, 0.9)
		defer stop()
		ctx, stop = context.WithTimeout(ctx, timeout)
		defer stop()
		// It is a request of its own, and no retry of the caller's.
		summary := request.Clone(ctx)
		summary.Header.Del("Idempotency-Key")
		response, err := t.send(ctx, summary, body)
		if err != nil {
			return &pb.RawReply{}
		}
		defer response.Body.Close()
		data, err := io.ReadAll(io.LimitReader(response.Body, maxPayloadBytes))
		if err != nil {
			return &pb.RawReply{}
		}
		reply := replyOf(response)
		reply.Chunks = []*pb.Chunk{{Data: data}}
		return reply
	})
}

func (t *Transport) send(ctx context.Context, like *http.Request, body []byte) (*http.Response, error) {
	request := like.Clone(ctx)
	request.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	request.Body, _ = request.GetBody()
	request.ContentLength = int64(len(body))
	request.Header.Del("Content-Length")
	// The service needs the decoded reply, and net/http decodes only what it has asked for itself.
	request.Header.Del("Accept-Encoding")
	return t.base().RoundTrip(request)
}

func (t *Transport) base() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

// A tap times a reply as the caller reads it, and records it at its end.
type tap struct {
	budget *Budget
	body   io.ReadCloser
	start  time.Time

	// A body may be closed while another goroutine reads it.
	mu        sync.Mutex
	record    *pb.RecordRequestRequest
	roomBytes int
}

func (t *tap) Read(buffer []byte) (int, error) {
	n, err := t.body.Read(buffer)
	t.mu.Lock()
	if reply := t.record.GetReply(); reply != nil && n > 0 && t.roomBytes > 0 {
		if t.roomBytes -= n + 32; t.roomBytes > 0 {
			reply.Chunks = append(reply.Chunks, &pb.Chunk{AtMs: t.elapsedMs(), Data: bytes.Clone(buffer[:n])})
		}
	}
	t.mu.Unlock()
	if err != nil {
		t.end()
	}
	return n, err
}

func (t *tap) Close() error {
	t.end()
	return t.body.Close()
}

func (t *tap) end() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.record != nil {
		t.record.GetReply().TotalMs = t.elapsedMs()
		t.budget.after(t.record)
		t.record = nil
	}
}

func (t *tap) elapsedMs() float64 { return time.Since(t.start).Seconds() * 1000 }

func replyOf(response *http.Response) *pb.RawReply {
	if response == nil {
		return &pb.RawReply{}
	}
	return &pb.RawReply{Status: uint32(response.StatusCode), ContentType: valid(response.Header.Get("Content-Type"))}
}

// withShare leaves the context a share of the time until its deadline, if it has one.
func withShare(ctx context.Context, share float64) (context.Context, context.CancelFunc) {
	if deadline, found := ctx.Deadline(); found {
		return context.WithTimeout(ctx, time.Duration(float64(time.Until(deadline))*share))
	}
	return ctx, func() {}
}

func endsInAny(path string, endings []string) bool {
	return slices.ContainsFunc(endings, func(ending string) bool { return strings.HasSuffix(path, ending) })
}

func credentialDigest(header http.Header) string {
	var keys []string
	for _, name := range credentialHeaders {
		keys = append(keys, header.Get(name))
	}
	digest := sha256.Sum256([]byte(strings.Join(keys, "\n")))
	return hex.EncodeToString(digest[:])
}
