package toolwave_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"reflect"
	"strings"
	"sync"
	"testing"

	"toolwave"
)

// given returns something that tests/clients/test_go.py has set up.
func given(t *testing.T, name string) string {
	value := os.Getenv("TEST_" + name)
	if value == "" {
		t.Fatal("these tests need servers; run: .venv/bin/pytest -m components tests/clients/test_go.py")
	}
	return value
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, tools ...toolwave.Tool) *toolwave.Dispatcher {
	return connectTo(t, given(t, "SERVER"), tools...)
}

func connectTo(t *testing.T, address string, tools ...toolwave.Tool) *toolwave.Dispatcher {
	options := &toolwave.Options{Tools: tools, Logger: slog.New(slog.DiscardHandler)}
	d := must(toolwave.Connect(t.Context(), address, options))
	t.Cleanup(func() { d.Close() })
	return d
}

type thing struct {
	Name string `json:"name" jsonschema:"which thing"`
	Note string `json:"note,omitempty"`
}

func writer[Out any](run func(context.Context, thing) (Out, error)) toolwave.Tool {
	return toolwave.Typed(toolwave.Tool{Name: "save", Writes: []string{"thing:{name}"}}, run)
}

func reader[Out any](run func(context.Context, thing) (Out, error)) toolwave.Tool {
	return toolwave.Typed(toolwave.Tool{Name: "load", Reads: []string{"thing:{name}"}}, run)
}

func echo(_ context.Context, it thing) (string, error) { return it.Name, nil }

// Each call is a tool and a thing's name, such as "save a".
func toolCall(index int, call string) map[string]any {
	tool, name, _ := strings.Cut(call, " ")
	function := map[string]any{"name": tool, "arguments": fmt.Sprintf(`{"name": %q}`, name)}
	return map[string]any{"index": index, "id": fmt.Sprint("c", index), "type": "function", "function": function}
}

func chat(calls ...string) toolwave.Input {
	listed := []any{}
	for index, call := range calls {
		listed = append(listed, toolCall(index, call))
	}
	return toolwave.Turn(map[string]any{"role": "assistant", "tool_calls": listed})
}

func chunk(finish any, calls ...any) map[string]any {
	delta := map[string]any{"role": "assistant", "tool_calls": calls}
	choice := map[string]any{"index": 0, "delta": delta, "finish_reason": finish}
	return map[string]any{"object": "chat.completion.chunk", "choices": []any{choice}}
}

func asText(value any) string { return string(must(json.Marshal(value))) }

func statuses(result *toolwave.Result) string {
	var each []string
	for _, call := range result.Calls {
		each = append(each, string(call.Status))
	}
	return strings.Join(each, " ")
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func contains(t *testing.T, text, part string) {
	t.Helper()
	if !strings.Contains(text, part) {
		t.Errorf("%.500q lacks %q", text, part)
	}
}

func refused(t *testing.T, err error, reason toolwave.Reason, words string) {
	t.Helper()
	if !errors.Is(err, reason) {
		t.Fatalf("got %v, want %s", err, reason)
	}
	contains(t, err.Error(), words)
}

// A journal collects text from any goroutine.
type journal struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (j *journal) Write(data []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.buffer.Write(data)
}

func (j *journal) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.buffer.String()
}

// A relay stands before a server, and its connections can be cut.
type relay struct {
	net.Listener
	mu    sync.Mutex
	conns []net.Conn
}

func newRelay(t *testing.T, target string) *relay {
	r := &relay{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
	t.Cleanup(func() { r.Close() })
	go func() {
		for {
			near, err := r.Accept()
			if err != nil {
				return
			}
			far := must(net.Dial("tcp", target))
			r.mu.Lock()
			r.conns = append(r.conns, near)
			r.mu.Unlock()
			go func() { io.Copy(far, near); far.Close() }()
			go func() { io.Copy(near, far); near.Close() }()
		}
	}()
	return r
}

func (r *relay) drop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.conns {
		conn.Close()
	}
}

func (r *relay) connections() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.conns)
}
