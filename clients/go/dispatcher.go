// Package toolwave is the client of a toolwave server. A [Dispatcher] runs a model's tool calls as
// concurrently as is safe, and a [Budget] watches what its conversation costs.
package toolwave

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	pb "toolwave/toolwavepb"
)

// Options configure a [Dispatcher].
type Options struct {
	// Tools run in this process.
	Tools  []Tool
	Access Access
	// Folder is where the tools look for relative paths, if not in the current folder.
	Folder string
	// Reconnect is how long a batch waits for a server: 30 s if zero, and not at all if negative.
	Reconnect time.Duration
	// Logger is [slog.Default] if nil.
	Logger *slog.Logger
}

// Dispatcher is a connection to a dispatcher. Any number of goroutines may use it.
type Dispatcher struct {
	channel   *channel
	tools     map[string]Tool
	declared  []*pb.Tool
	folder    string
	reconnect time.Duration
	log       *slog.Logger
	closing   chan struct{}

	// mu also guards the streams, batches and calls, since a call outlives its stream. It is never
	// held while the caller's code runs.
	mu      sync.Mutex
	listing *pb.ListToolsResponse
	latest  *stream
	streams map[*stream]struct{}
}

// Connect registers the tools with the server at address, which is HOST:PORT. The context applies
// only to connecting. The options may be nil.
func Connect(ctx context.Context, address string, options *Options) (*Dispatcher, error) {
	options = cmp.Or(options, &Options{})
	channel, err := newChannel(address, "dispatcher", options.Access)
	if err != nil {
		return nil, err
	}
	d := &Dispatcher{
		channel:   channel,
		tools:     map[string]Tool{},
		folder:    options.Folder,
		reconnect: cmp.Or(options.Reconnect, 30*time.Second),
		log:       cmp.Or(options.Logger, slog.Default()),
		closing:   make(chan struct{}),
		streams:   map[*stream]struct{}{},
	}
	if d.folder != "" {
		if d.folder, err = resolved(d.folder); err != nil {
			return nil, err
		}
	}
	for _, tool := range options.Tools {
		declared, err := tool.declaration()
		if err != nil {
			return nil, refuse(ErrInvalidTool, "the tool %q cannot be registered: %v", tool.Name, err)
		}
		if _, taken := d.tools[tool.Name]; taken {
			return nil, refuse(ErrInvalidTool, "two tools are named %q; rename one", tool.Name)
		}
		d.tools[tool.Name], d.declared = tool, append(d.declared, declared)
	}
	d.mu.Lock()
	_, why := d.live(ctx.Done())
	d.mu.Unlock()
	if why != nil {
		d.Close()
		return nil, cmp.Or(ctx.Err(), error(why))
	}
	d.warnOfOpaqueTools()
	return d, nil
}

// Close cancels the open batches, which still get their results, and ends the connection.
func (d *Dispatcher) Close() error {
	d.mu.Lock()
	if !isClosed(d.closing) {
		close(d.closing)
	}
	streams := slices.Collect(maps.Keys(d.streams))
	for _, s := range streams {
		s.close()
	}
	d.mu.Unlock()
	for _, s := range streams {
		<-s.closed
	}
	return nil
}

// Format is a provider's way to list tools.
type Format string

const (
	OpenAI          Format = "openai"
	OpenAIResponses Format = "openai-responses"
	Anthropic       Format = "anthropic"
)

// ToolSchemas returns the `tools` for a model request: the caller's, the server's and run_tools.
// An MCP server may change them at any time.
func (d *Dispatcher) ToolSchemas(format Format) (json.RawMessage, error) {
	schemas, found := d.listed().SchemasJson[string(format)]
	if !found {
		return nil, refuse(ErrUnknownFormat, "%q is no format; use OpenAI, OpenAIResponses or Anthropic", format)
	}
	return json.RawMessage(schemas), nil
}

// Policy returns a few lines for the system prompt, on when to batch calls.
func (d *Dispatcher) Policy() string { return d.listed().Policy }

// Run runs a batch, and returns each call's status and times beside the answer. The options may
// be nil.
//
// When the context ends, the calls are interrupted and Run still returns a result for every one,
// with no error: a conversation cannot go on without them. The same holds for the other runs.
func (d *Dispatcher) Run(ctx context.Context, input Input, options *RunOptions) (*Result, error) {
	response, err := d.run(ctx, input, options, false)
	if err != nil {
		return nil, err
	}
	return resultOf(response), nil
}

// RunTurn runs the calls in a model's reply, which is anything that [Turn] takes, or [Events] or
// [SSE]. It returns the messages to append: the assistant's own, then the results.
func (d *Dispatcher) RunTurn(ctx context.Context, reply any, options *RunOptions) ([]json.RawMessage, error) {
	return d.answer[[]json.RawMessage](ctx, Turn(reply), options)
}

// RunTools runs a list of [Step], or all the arguments of run_tools.
func (d *Dispatcher) RunTools(ctx context.Context, steps any, options *RunOptions) (*StepsResult, error) {
	return d.answer[*StepsResult](ctx, Steps(steps), options)
}

// RunParallel gives a list of [Task], or all the arguments of run_parallel, to sub-agents.
func (d *Dispatcher) RunParallel(ctx context.Context, tasks any, options *RunOptions) (*StepsResult, error) {
	return d.answer[*StepsResult](ctx, Tasks(tasks), options)
}

// Plan says in which wave each call would run, and why it waits. It runs nothing.
func (d *Dispatcher) Plan(ctx context.Context, input Input, options *RunOptions) ([]PlannedCall, error) {
	start, err := d.start(ctx, input, cmp.Or(options, &RunOptions{}))
	if err != nil {
		return nil, err
	}
	var calls []PlannedCall
	err = d.unary(ctx, func(client pb.DispatcherClient) error {
		request := &pb.PlanBatchRequest{Batch: start.Batch, Tools: d.declared, Folder: start.Folder}
		response, err := client.PlanBatch(ctx, request)
		for _, call := range response.GetCalls() {
			calls = append(calls, plannedOf(call))
		}
		return err
	})
	return calls, err
}

// ReadOutput reads limit characters of an output that was clipped, or 10,000 if limit is zero.
// Past its end, it returns nothing.
func (d *Dispatcher) ReadOutput(ctx context.Context, handle string, offset, limit int) (string, error) {
	if min(offset, limit) < 0 {
		return "", refuse(ErrInvalidRequest, "offset and limit cannot be negative; count from the output's start")
	}
	var response *pb.ReadOutputResponse
	err := d.unary(ctx, func(client pb.DispatcherClient) (err error) {
		request := &pb.ReadOutputRequest{Handle: valid(handle), Offset: uint64(offset), Limit: clamped(limit)}
		response, err = client.ReadOutput(ctx, request)
		return err
	})
	return response.GetText(), err
}

func (d *Dispatcher) run(ctx context.Context, input Input, options *RunOptions, answerOnly bool) (*pb.RunBatchResponse, error) {
	options = cmp.Or(options, &RunOptions{})
	start, err := d.start(ctx, input, options)
	if err != nil {
		return nil, err
	}
	start.Batch.AnswerOnly = answerOnly
	b := d.newBatch(ctx, start, options)
	defer context.AfterFunc(ctx, b.cancel)()
	if input.pieces != nil {
		return b.answerWhileReading(input.pieces)
	}
	return b.answer()
}

func (d *Dispatcher) start(ctx context.Context, input Input, options *RunOptions) (*pb.StartBatch, error) {
	request, err := input.request(ctx, options)
	if err != nil {
		return nil, err
	}
	folder := d.folder
	if folder == "" {
		folder, err = resolved(".")
	}
	return &pb.StartBatch{Batch: request, Folder: folder}, err
}

func (d *Dispatcher) answer[T any](ctx context.Context, input Input, options *RunOptions) (T, error) {
	var decoded T
	response, err := d.run(ctx, input, options, true)
	if err != nil {
		return decoded, err
	}
	if err := json.Unmarshal([]byte(response.AnswerJson), &decoded); err != nil {
		return decoded, fmt.Errorf("toolwave: the batch ran, but its answer cannot be read: %w", err)
	}
	return decoded, nil
}

func resolved(folder string) (string, error) {
	path, err := filepath.Abs(folder)
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		return "", refuse(ErrInvalidSetting, "the tools' folder cannot be used: %v; set Options.Folder", err)
	}
	return valid(path), nil
}

func (d *Dispatcher) listed() *pb.ListToolsResponse {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.listing
}

func (d *Dispatcher) warnOfOpaqueTools() {
	var names []string
	for _, tool := range d.listed().Tools {
		if _, ours := d.tools[tool.Name]; ours && len(tool.Reads)+len(tool.Writes) == 0 && !tool.GetExclusive() {
			names = append(names, tool.Name)
		}
	}
	if names != nil {
		d.log.Warn("toolwave: these tools declare no effect, so their calls run one at a time; "+
			"set Reads, Writes or ReadOnly", "tools", names)
	}
}
