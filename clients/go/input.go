package toolwave

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"io"
	"iter"
	"math"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	pb "toolwave/toolwavepb"
)

// Input is the calls of one batch. [Turn], [Events], [SSE], [Steps] and [Tasks] make one.
//
// Each takes JSON text as a string, []byte or [json.RawMessage], an SDK's object with a RawJSON
// method, or any value that encoding/json can write.
type Input struct {
	fill   func(*pb.Batch) error
	pieces iter.Seq2[*pb.Chunks, error]
}

// Step is one call of run_tools.
type Step struct {
	Tool      string `json:"tool"`
	Arguments any    `json:"arguments,omitempty"`
	Label     string `json:"label,omitempty"`
	// After holds the labels of earlier steps that must succeed first.
	After []string `json:"after,omitempty"`
}

// Task is the work of one sub-agent.
type Task struct {
	Description string `json:"description,omitempty"`
	Prompt      string `json:"prompt"`
}

// Turn is an assistant message or a whole response, from OpenAI Chat, OpenAI Responses or
// Anthropic Messages.
func Turn(reply any) Input {
	if input, ok := reply.(Input); ok {
		return input
	}
	return Input{fill: func(batch *pb.Batch) error {
		text, err := asJSON(reply)
		batch.Input = &pb.Batch_TurnJson{TurnJson: text}
		return err
	}}
}

// Steps is a list of [Step], or all the arguments of run_tools.
func Steps(steps any) Input {
	return Input{fill: func(batch *pb.Batch) error {
		text, err := asArguments("steps", steps)
		batch.Input = &pb.Batch_RunToolsJson{RunToolsJson: text}
		return err
	}}
}

// Tasks is a list of [Task], or all the arguments of run_parallel.
func Tasks(tasks any) Input {
	return Input{fill: func(batch *pb.Batch) error {
		text, err := asArguments("tasks", tasks)
		batch.Input = &pb.Batch_RunParallelJson{RunParallelJson: text}
		return err
	}}
}

// Events is a turn as its provider streams it. Read-only calls start while the model still writes.
//
// The sequence is read on the goroutine of the run, so give the model's request the run's context.
// If it yields an error, the run returns that error, with no write done.
func Events[Event any](events iter.Seq2[Event, error]) Input {
	return Input{pieces: func(yield func(*pb.Chunks, error) bool) {
		for event, err := range events {
			var text string
			if err == nil {
				text, err = asJSON(event)
			}
			if !yield(&pb.Chunks{EventsJson: []string{text}, More: true}, err) {
				return
			}
		}
	}}
}

// SSE is like [Events], for the body of a streamed HTTP response.
func SSE(body io.Reader) Input {
	return Input{pieces: func(yield func(*pb.Chunks, error) bool) {
		buffer := make([]byte, 32<<10)
		for {
			n, err := body.Read(buffer)
			if n > 0 && !yield(&pb.Chunks{Sse: bytes.Clone(buffer[:n]), More: true}, nil) {
				return
			}
			if err != nil {
				if err != io.EOF {
					yield(nil, err)
				}
				return
			}
		}
	}}
}

// Order says how to order a call whose tool declares no effect.
type Order string

const (
	// Inferred runs it alone. It is the default for a turn.
	Inferred Order = "inferred"
	// Declared lets it overlap all but declared writes. It is the default for steps.
	Declared Order = "declared"
)

// OnFailure says what happens after a call fails.
type OnFailure string

const (
	// Protect skips the writes that conflict with it. It is the default for a turn.
	Protect OnFailure = "protect"
	// Stop starts nothing more.
	Stop OnFailure = "stop"
	// Cancel also interrupts the calls in flight.
	Cancel OnFailure = "cancel"
	// Continue runs everything else.
	Continue OnFailure = "continue"
)

// RunOptions override the server's settings and the model's own options. Zero means unset.
type RunOptions struct {
	// Session names the conversation, for exclusive tools and its output allowance.
	Session string
	// RequestID makes the batch run at most once, also if another process sends it again.
	RequestID string
	// Traceparent is the trace to join, if not that of the context's OpenTelemetry span.
	Traceparent string
	// Approve is asked about each call just before it would start, one call at a time. An error
	// denies the call, and its text tells the model why. The context ends if the question is moot.
	Approve func(context.Context, Call) error
	// OnProgress hears when each call is queued, starts and ends, one report at a time.
	OnProgress func(Progress)

	Order           Order
	OnFailure       OnFailure
	MaxParallel     int
	CallTimeout     time.Duration
	TotalTimeout    time.Duration
	ExitCodeIsError *bool
	PerCallChars    int
	MaxOutputChars  int
}

func (in Input) request(ctx context.Context, o *RunOptions) (*pb.Batch, error) {
	order, isOrder := pb.Order_value["ORDER_"+enumName(o.Order)]
	onFailure, isPolicy := pb.OnFailure_value["ON_FAILURE_"+enumName(o.OnFailure)]
	switch {
	case in.fill == nil && in.pieces == nil:
		return nil, refuse(ErrEmptyBatch, "there is no input; make one with Turn, Steps or Tasks")
	case !isOrder:
		return nil, refuse(ErrInvalidRequest, "Order cannot be %q; use Inferred or Declared", o.Order)
	case !isPolicy:
		return nil, refuse(ErrInvalidRequest,
			"OnFailure cannot be %q; use Protect, Stop, Cancel or Continue", o.OnFailure)
	case min(o.MaxParallel, o.PerCallChars, o.MaxOutputChars) < 0 || min(o.CallTimeout, o.TotalTimeout) < 0:
		return nil, refuse(ErrInvalidRequest, "a limit in RunOptions is negative; leave it zero for the default")
	case !utf8.ValidString(o.Session + " " + o.RequestID + " " + o.Traceparent):
		return nil, refuse(ErrInvalidRequest, "Session, RequestID and Traceparent must be UTF-8; write bytes as hex")
	}
	batch := &pb.Batch{
		Session:     o.Session,
		RequestId:   o.RequestID,
		Traceparent: cmp.Or(o.Traceparent, traceparent(ctx)),
	}
	options := &pb.BatchOptions{
		Order:           pb.Order(order),
		OnFailure:       pb.OnFailure(onFailure),
		MaxParallel:     clamped(o.MaxParallel),
		CallTimeoutMs:   milliseconds(o.CallTimeout),
		TotalTimeoutMs:  milliseconds(o.TotalTimeout),
		ExitCodeIsError: o.ExitCodeIsError,
		PerCallChars:    clamped(o.PerCallChars),
		MaxOutputChars:  clamped(o.MaxOutputChars),
	}
	if proto.Size(options) > 0 {
		batch.Options = options
	}
	if in.pieces != nil {
		batch.Input = &pb.Batch_Stream{Stream: &pb.Chunks{More: true}}
		return batch, nil
	}
	return batch, in.fill(batch)
}

func enumName[T ~string](value T) string {
	return cmp.Or(strings.ToUpper(string(value)), "UNSPECIFIED")
}

func clamped[T int | time.Duration](n T) uint32 { return uint32(min(int64(n), math.MaxUint32)) }

// It rounds up, because zero would mean no limit of the caller's.
func milliseconds(d time.Duration) uint32 {
	return clamped(d/time.Millisecond + min(d%time.Millisecond, 1))
}

func asArguments(name string, value any) (string, error) {
	text, err := asJSON(value)
	if text == "null" {
		text = "[]"
	}
	if strings.HasPrefix(strings.TrimSpace(text), "[") {
		text = `{"` + name + `":` + text + "}"
	}
	return text, err
}

func asJSON(value any) (string, error) {
	// Marshalling an SDK's reply would add every field that the provider left out.
	if reply, ok := value.(interface{ RawJSON() string }); ok && reply.RawJSON() != "" {
		value = reply.RawJSON()
	}
	var text string
	switch value := value.(type) {
	case string:
		text = value
	case []byte:
		text = string(value)
	case json.RawMessage:
		text = string(value)
	default:
		data, err := marshal(value)
		if err != nil {
			return "", refuse(ErrInvalidJSON,
				"the batch cannot be sent as JSON: %v; pass plain values or an SDK's reply", err)
		}
		text = string(data)
	}
	if !utf8.ValidString(text) {
		return "", refuse(ErrInvalidJSON, "the batch is not UTF-8; convert it")
	}
	if len(text) > maxPayloadBytes {
		return "", batchTooLarge()
	}
	return text, nil
}

func batchTooLarge() *Error {
	return refuse(ErrTooLarge, "the batch is larger than the limit of 64 MiB for a message; split it")
}

// A model reads this JSON, so `<`, `>` and `&` stay as they are. The rest is as in encoding/json,
// for which the caller's types are written.
func marshal(value any) ([]byte, error) {
	return jsonv2.Marshal(value, json.DefaultOptionsV1(), jsontext.EscapeForHTML(false))
}
