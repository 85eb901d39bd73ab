package toolwave

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"iter"
	mathrand "math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "toolwave/toolwavepb"
)

const (
	keptBytes = 32 << 20
	// A batch that kills each server that gets it must not go on doing so.
	maxLosses  = 10
	firstDelay = 20 * time.Millisecond
	maxDelay   = time.Second
)

// A batch is seen through to its answer, over as many streams as that takes.
type batch struct {
	d          *Dispatcher
	ctx        context.Context
	start      *pb.StartBatch
	parent     *running
	approver   *approver
	onProgress func(Progress)
	outcomes   chan outcome
	reported   chan struct{}
	// readWhole is closed when the model's stream has ended. It is nil for other input.
	readWhole chan struct{}
	// cancelled is closed by the first cancel, whatever its cause.
	cancelled chan struct{}
	losses    int
	store     string

	// The rest needs the dispatcher's lock.
	stream     *stream
	key        uint64
	cancelSent bool
	known      map[place]*running
	roomBytes  int
	reports    []*pb.Progress
	fallback   *pb.Fallback
}

// An outcome ends one attempt. If lost, the batch was sent, so some of its calls may have run.
type outcome struct {
	response *pb.RunBatchResponse
	why      *Error
	lost     bool
}

func outcomeOf(end *pb.BatchEnd) outcome {
	if response := end.GetResponse(); response != nil {
		return outcome{response: response}
	}
	return outcome{why: &Error{Reason(end.GetRefusal().GetReason()), end.GetRefusal().GetMessage()}}
}

func (d *Dispatcher) newBatch(ctx context.Context, start *pb.StartBatch, options *RunOptions) *batch {
	b := &batch{
		d: d, ctx: ctx, start: start, onProgress: options.OnProgress,
		outcomes: make(chan outcome, 1), reported: make(chan struct{}, 1), cancelled: make(chan struct{}),
		known:     map[place]*running{},
		roomBytes: min(keptBytes, (maxPayloadBytes-proto.Size(start))/2),
	}
	if parent, ok := ctx.Value(runningKey{}).(*running); ok && parent.batch.d == d {
		b.parent, b.approver = parent, parent.batch.approver
		start.Batch.Session = cmp.Or(start.Batch.Session, parent.Session)
	}
	if options.Approve != nil {
		b.approver = &approver{approve: options.Approve}
	}
	start.NeedsApproval, start.Watch, start.Fallback = b.approver != nil, b.onProgress != nil, true
	if start.Batch.RequestId == "" {
		start.PrivateId, start.Batch.RequestId = true, rand.Text()
	}
	return b
}

func (b *batch) answer() (*pb.RunBatchResponse, error) {
	last := b.untilAnswered()
	if b.losses > 0 {
		b.stopLeftovers()
	}
	switch {
	case last.response != nil:
		return last.response, nil
	case b.losses == 0:
		return nil, last.why
	case b.fallback == nil:
		return nil, refuse(last.why.Reason, "the dispatcher was lost, and its own tools may have run: %s", last.why.Message)
	}
	b.d.log.Warn("toolwave: a batch lost its dispatcher, and is answered from what is known", "cause", last.why.Message)
	return lastResort(b.fallback, b.knownEndings())
}

func (b *batch) untilAnswered() outcome {
	var deadline time.Time
	for delay := firstDelay; ; delay = min(2*delay, maxDelay) {
		last := b.attempt()
		switch {
		case last.response != nil:
			return last
		case last.lost:
			b.losses, deadline = b.losses+1, time.Time{}
			if b.readWhole != nil {
				select {
				case <-b.readWhole:
				case <-b.cancelled:
				}
			}
		case b.losses == 0 && last.why.Reason == ErrStoreUnavailable && b.start.PrivateId:
			// An id of the client's own is no reason to stop work while the store is down.
			b.start.PrivateId, b.start.Batch.RequestId = false, ""
			continue
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(b.d.reconnect)
		}
		if !b.mayRetry(last.why.Reason) || time.Now().After(deadline) {
			return last
		}
		b.pause(delay/2 + mathrand.N(delay/2))
	}
}

func (b *batch) mayRetry(reason Reason) bool {
	if isClosed(b.cancelled) || isClosed(b.d.closing) {
		return false
	}
	if b.losses == 0 {
		return reason == ErrUnavailable
	}
	passing := slices.Contains([]Reason{ErrUnavailable, ErrOverloaded, ErrStoreUnavailable}, reason)
	return passing && b.start.Batch.RequestId != "" && b.losses < maxLosses
}

func (b *batch) pause(delay time.Duration) {
	select {
	case <-time.After(delay):
	case <-b.cancelled:
	case <-b.d.closing:
	}
}

func (b *batch) attempt() outcome {
	b.d.mu.Lock()
	heard := len(b.reports)
	why := b.send()
	b.d.mu.Unlock()
	if why != nil {
		return outcome{why: why}
	}
	for {
		select {
		case <-b.reported:
			heard = b.tell(heard)
		case last := <-b.outcomes:
			b.tell(heard)
			return last
		}
	}
}

// tell passes on the reports after the first heard. It runs on the batch's own goroutine, so that
// a slow listener holds up no other batch.
func (b *batch) tell(heard int) int {
	if b.onProgress == nil {
		return heard
	}
	b.d.mu.Lock()
	reports := b.reports
	b.d.mu.Unlock()
	for _, report := range reports[heard:] {
		func() {
			defer func() {
				if panicked := recover(); panicked != nil {
					b.d.crashed("OnProgress", panicked)
				}
			}()
			b.onProgress(progressOf(report))
		}()
	}
	return len(reports)
}

func (b *batch) stopLeftovers() {
	var left []*running
	b.d.mu.Lock()
	for _, call := range b.known {
		if !call.ended && call.stream == nil {
			call.interrupt()
			left = append(left, call)
		}
	}
	b.d.mu.Unlock()
	awaitStop(left)
}

// answerWhileReading reads on the caller's goroutine, so that nothing touches the model's stream
// once the run has returned.
func (b *batch) answerWhileReading(pieces iter.Seq2[*pb.Chunks, error]) (response *pb.RunBatchResponse, err error) {
	b.readWhole = make(chan struct{})
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		response, err = b.answer()
	}()
	var broken error
	defer func() {
		if !isClosed(b.readWhole) {
			b.cancel()
		}
		<-answered
		// A stream that breaks because of the run's own context is a cancel like any other.
		if broken != nil && b.ctx.Err() == nil {
			response, err = nil, fmt.Errorf("toolwave: the model's stream broke: %w", broken)
		}
	}()
	for piece, fault := range pieces {
		if broken = fault; broken != nil || b.ctx.Err() != nil || isClosed(answered) {
			return
		}
		b.forward(piece)
	}
	b.forward(&pb.Chunks{})
	close(b.readWhole)
	return
}

func (b *batch) forward(piece *pb.Chunks) {
	b.d.mu.Lock()
	defer b.d.mu.Unlock()
	if b.ctx.Err() != nil { // The last piece would let the writes start.
		return
	}
	whole := b.start.Batch.GetStream()
	whole.EventsJson = append(whole.EventsJson, piece.EventsJson...)
	whole.Sse, whole.More = append(whole.Sse, piece.Sse...), piece.More
	if b.stream != nil {
		message := b.stream.outbox.message(proto.Size(piece))
		message.Chunks = append(message.Chunks, &pb.MoreChunks{BatchKey: b.key, Chunks: piece})
	}
}

func (b *batch) cancel() {
	b.d.mu.Lock()
	defer b.d.mu.Unlock()
	if !isClosed(b.cancelled) {
		close(b.cancelled)
	}
	b.passOnCancel()
}

// The methods from here on need the lock.

func (b *batch) passOnCancel() {
	if b.stream != nil && (b.ctx.Err() != nil || isClosed(b.cancelled)) {
		b.stream.cancel(b)
	}
}

func (b *batch) send() *Error {
	s, why := b.chooseStream()
	if why != nil {
		return why
	}
	start := proto.CloneOf(b.start)
	if b.parent != nil && b.parent.stream == s {
		start.ParentCallKey = new(b.parent.key)
	}
	if b.losses > 0 {
		start.Resume = b.resume()
	} else {
		b.store = s.listing.Store
	}
	sizeBytes := proto.Size(start)
	if sizeBytes > maxPayloadBytes {
		return batchTooLarge()
	}
	s.send(b, start, sizeBytes)
	b.passOnCancel() // In the same message as the start, so that nothing runs.
	return nil
}

// chooseStream lets go of the lock while it waits.
func (b *batch) chooseStream() (*stream, *Error) {
	// A nested batch must be on its parent's stream, or it could wait for its parent.
	for p := b.parent; p != nil && p.ctx.Err() == nil && !isClosed(b.d.closing); {
		if p.stream != nil {
			return p.stream, nil
		}
		if isClosed(b.cancelled) {
			break
		}
		b.d.mu.Unlock()
		b.pause(firstDelay)
		b.d.mu.Lock()
	}
	s, why := b.d.live(b.cancelled)
	if why != nil && isClosed(b.cancelled) && b.d.connecting() {
		// Only a server can write the results of a cancelled batch, so it is worth a short wait.
		patience, stop := context.WithTimeout(context.Background(), stopGrace)
		defer stop()
		return b.d.live(patience.Done())
	}
	return s, why
}

func (b *batch) resume() *pb.Resume {
	resume := &pb.Resume{Store: b.store, Accepted: b.fallback != nil}
	for at, call := range b.known {
		known := &pb.KnownCall{Index: uint32(at.index), Running: !call.ended, Result: call.result}
		if at.step >= 0 {
			known.Step = new(uint32(at.step))
		}
		resume.Calls = append(resume.Calls, known)
	}
	return resume
}

func (b *batch) note(report *pb.Progress) {
	b.reports = append(b.reports, report)
	signal(b.reported)
}

func (b *batch) settle(last outcome) {
	b.stream = nil
	b.outcomes <- last
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
