package toolwave

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"google.golang.org/protobuf/proto"

	pb "toolwave/toolwavepb"
)

const (
	stopGrace = 2 * time.Second
	lostText  = "Error: The dispatcher was lost; this call may have had effects, so check first."
)

// Call is one call of a tool.
type Call struct {
	// ID is the provider's call id, or the step's label.
	ID        string
	Tool      string
	Session   string
	Arguments json.RawMessage
	// ReadOnly is set only when the call is put up for approval.
	ReadOnly bool
}

// CallFrom returns the call whose tool was given this context.
func CallFrom(ctx context.Context) (Call, bool) {
	if call, ok := ctx.Value(runningKey{}).(*running); ok {
		return call.Call, true
	}
	return Call{}, false
}

type runningKey struct{}

// A place is a call's position in its batch, which holds across attempts. -1 stands for unset.
type place struct{ index, step int }

var nowhere = place{-1, -1}

func placeOf(call *pb.Invocation) place {
	found := nowhere
	if call.Index != nil {
		found.index = int(*call.Index)
	}
	if call.Step != nil {
		found.step = int(*call.Step)
	}
	return found
}

// running is a call or a question that this process owes an answer for.
type running struct {
	Call
	batch     *batch
	place     place
	ctx       context.Context
	interrupt context.CancelFunc
	done      chan struct{}

	// stream is nil while the batch is between two streams, and once the call has ended.
	stream *stream
	key    uint64
	ended  bool
	// result is nil if it was too large to keep.
	result *pb.ToolResult
}

func (s *stream) track(b *batch, call *pb.Invocation, at place) *running {
	r := &running{
		Call:  Call{call.Id, call.Tool, b.start.Batch.Session, json.RawMessage(call.ArgumentsJson), call.ReadOnly},
		batch: b, place: at, done: make(chan struct{}), stream: s, key: call.CallKey,
	}
	// Only the dispatcher interrupts a call, so that it knows why the call ended.
	r.ctx, r.interrupt = context.WithCancel(context.WithoutCancel(b.ctx))
	s.calls[r.key] = r
	return r
}

// attach picks up a call that an earlier attempt at the batch has started.
func (s *stream) attach(b *batch, call *pb.Invocation) bool {
	known := b.known[placeOf(call)]
	switch {
	case known == nil:
		return false
	case !known.ended:
		known.stream, known.key, s.calls[call.CallKey] = s, call.CallKey, known
	case known.result == nil:
		s.sendResult(call.CallKey, &pb.ToolResult{Text: lostText, IsError: true})
	default:
		s.sendResult(call.CallKey, known.result)
	}
	return true
}

func (s *stream) invoke(b *batch, call *pb.Invocation) func() {
	r := s.track(b, call, placeOf(call))
	if r.place != nowhere {
		b.known[r.place] = r
	}
	return r.run
}

func (r *running) run() {
	var result *pb.ToolResult
	defer func() {
		if result == nil {
			result = failed(r.batch.d.crashed("the tool "+r.Tool, recover()))
		}
		r.finish(result)
	}()
	var value any
	err := r.ctx.Err()
	if err == nil {
		value, err = r.batch.d.tools[r.Tool].Run(context.WithValue(r.ctx, runningKey{}, r), r.Arguments)
	}
	switch interrupted := r.ctx.Err() != nil; {
	case err == nil:
		result = returned(value)
	case interrupted && errors.Is(err, context.Canceled):
		result = &pb.ToolResult{IsError: true, Stopped: true}
	default:
		result = failed(err)
		result.Stopped = interrupted
	}
}

func (r *running) finish(result *pb.ToolResult) {
	b, sizeBytes := r.batch, proto.Size(result)
	b.d.mu.Lock()
	defer b.d.mu.Unlock()
	if r.stream != nil {
		// The context tells the batch on another goroutine, and this result must not overtake that.
		b.passOnCancel()
		r.stream.sendResult(r.key, result)
	}
	if r.place != nowhere && sizeBytes <= b.roomBytes {
		b.roomBytes -= sizeBytes
		r.result = result
	}
	r.untrack()
}

func (r *running) untrack() {
	if r.stream != nil {
		delete(r.stream.calls, r.key)
	}
	r.stream, r.ended = nil, true
	r.interrupt()
	close(r.done)
}

// An approver asks one question at a time, in order, since it probably reads a terminal.
type approver struct {
	approve func(context.Context, Call) error
	// last is closed when the latest question is over.
	last chan struct{}
}

func (s *stream) ask(b *batch, call *pb.Invocation) func() {
	r := s.track(b, call, nowhere)
	before := b.approver.last
	b.approver.last = r.done
	return func() {
		if before != nil {
			<-before
		}
		approval := &pb.Approval{CallKey: call.CallKey}
		answered := false
		defer func() {
			if !answered {
				approval.Reason = b.d.crashed("asking for approval", recover())
			}
			r.answer(approval)
		}()
		if r.ctx.Err() == nil {
			err := b.approver.approve(r.ctx, r.Call)
			if approval.Approved = err == nil; err != nil {
				approval.Reason = err.Error()
			}
		}
		answered = true
	}
}

func (r *running) answer(approval *pb.Approval) {
	mu := &r.batch.d.mu
	approval.Reason = valid(fmt.Sprintf("%.10000s", approval.Reason))
	mu.Lock()
	defer mu.Unlock()
	if r.ctx.Err() == nil {
		r.batch.passOnCancel()
		message := r.stream.outbox.message(len(approval.Reason))
		message.Approvals = append(message.Approvals, approval)
	}
	if !approval.Approved {
		// A denial may make the next question moot. The dispatcher interrupts this one last.
		mu.Unlock()
		<-r.ctx.Done()
		mu.Lock()
	}
	r.untrack()
}

// crashed logs the stack of the caller's code that did not return, and says what happened.
func (d *Dispatcher) crashed(who string, panicked any) string {
	problem := fmt.Sprintf("%s panicked: %v", who, panicked)
	if panicked == nil {
		problem = who + " ended its goroutine"
	}
	d.log.Error("toolwave: recovered", "problem", problem, "stack", string(debug.Stack()))
	return problem
}

func awaitStop(calls []*running) {
	patience := time.After(stopGrace)
	for _, call := range calls {
		select {
		case <-call.done:
		case <-patience:
			return
		}
	}
}
