package toolwave

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "toolwave/toolwavepb"
)

const (
	revision       = 1
	cancelPatience = 10 * time.Second
)

// A stream is the client's end of one Connect stream. Each has a connection of its own, so that a
// new one may reach another server and sits out no earlier delay.
type stream struct {
	d     *Dispatcher
	conn  *grpc.ClientConn
	abort context.CancelFunc
	// opened is closed once the tools are registered, or the stream has failed.
	opened chan struct{}
	closed chan struct{}
	// users are those whom the connection must outlast.
	users sync.WaitGroup

	outbox  outbox
	listing *pb.ListToolsResponse
	failure *Error
	// A retired stream takes no new batch, except one that is nested in a call of its own.
	retired bool
	lastKey uint64
	batches map[uint64]*batch
	calls   map[uint64]*running
}

// live returns the stream for new batches. All who wait share one attempt to connect. It needs the
// lock, and lets go of it while it waits.
func (d *Dispatcher) live(giveUp <-chan struct{}) (*stream, *Error) {
	for !isClosed(d.closing) {
		if d.latest == nil || d.latest.retired {
			conn, why := d.channel.dial()
			if why != nil {
				return nil, why
			}
			d.latest = d.open(conn)
		}
		s := d.latest
		if s.listing == nil {
			d.mu.Unlock()
			select {
			case <-s.opened:
			case <-giveUp:
			}
			d.mu.Lock()
		}
		switch {
		case s.failure != nil:
			return nil, s.failure
		case s.listing == nil:
			return nil, refuse(ErrUnavailable, "the context ended before %s answered", d.channel.address)
		case !s.retired:
			return s, nil
		}
	}
	return nil, refuse(ErrUnavailable, "the Dispatcher was closed")
}

func (d *Dispatcher) connecting() bool { return d.latest.listing == nil && d.latest.failure == nil }

func (d *Dispatcher) unary(ctx context.Context, call func(pb.DispatcherClient) error) error {
	d.mu.Lock()
	s, why := d.live(ctx.Done())
	if why != nil {
		d.mu.Unlock()
		return cmp.Or(ctx.Err(), error(why))
	}
	s.users.Add(1)
	d.mu.Unlock()
	defer s.users.Done()
	return d.channel.explainFor(ctx, call(pb.NewDispatcherClient(s.conn)))
}

func (d *Dispatcher) open(conn *grpc.ClientConn) *stream {
	ctx, abort := context.WithCancel(context.Background())
	s := &stream{
		d: d, conn: conn, abort: abort,
		opened: make(chan struct{}), closed: make(chan struct{}),
		outbox:  outbox{filled: make(chan struct{}, 1)},
		batches: map[uint64]*batch{}, calls: map[uint64]*running{},
	}
	d.streams[s] = struct{}{}
	register := &pb.Register{Tools: d.declared}
	s.outbox.message(proto.Size(register)).Register = register
	s.endUnless(func() bool { return s.listing != nil }, connectTimeout, "did not answer in 10 s; check the address")
	s.users.Go(func() {
		why := d.channel.explain(s.read(ctx))
		d.mu.Lock()
		defer d.mu.Unlock()
		s.end(why)
	})
	return s
}

func (s *stream) read(ctx context.Context) error {
	rpc, err := pb.NewDispatcherClient(s.conn).Connect(ctx)
	if err != nil {
		return err
	}
	s.users.Go(func() { s.write(ctx, rpc) })
	for {
		message, err := rpc.Recv()
		if err == io.EOF {
			return errors.New("it ended the stream")
		} else if err != nil {
			return err
		}
		s.d.mu.Lock()
		work := s.receive(message)
		s.d.mu.Unlock()
		s.outbox.launch(work)
	}
}

func (s *stream) write(ctx context.Context, rpc pb.Dispatcher_ConnectClient) {
	for s.outbox.wait(ctx) {
		s.d.mu.Lock()
		messages := s.outbox.take()
		s.d.mu.Unlock()
		for _, message := range messages {
			if rpc.Send(message) != nil {
				return // The reader hears why.
			}
		}
	}
}

// The methods from here on need the lock.

// receive returns the calls and questions to start.
func (s *stream) receive(message *pb.ConnectResponse) (work []func()) {
	if s.failure != nil {
		return nil
	}
	if listing := message.Registered; listing != nil {
		if listing.Revision < revision {
			s.end(refuse(ErrServerTooOld, "the server at %s is older than this client; upgrade it", s.d.channel.address))
			return nil
		}
		if s.listing == nil {
			close(s.opened)
		}
		s.listing, s.d.listing = listing, listing
	}
	for _, call := range message.ApprovalRequests {
		if b := s.batches[call.BatchKey]; b != nil {
			work = append(work, s.ask(b, call))
		}
	}
	for _, call := range message.Invocations {
		if b := s.batches[call.BatchKey]; b != nil && !s.attach(b, call) {
			work = append(work, s.invoke(b, call))
		}
	}
	for _, key := range message.Interrupts {
		if call := s.calls[key]; call != nil {
			call.interrupt()
		}
	}
	for _, report := range message.Progress {
		if b := s.batches[report.BatchKey]; b != nil {
			b.note(report)
		}
	}
	for _, fallback := range message.Fallbacks {
		if b := s.batches[fallback.BatchKey]; b != nil {
			b.fallback = fallback
		}
	}
	for _, end := range message.Ends {
		if b := s.batches[end.BatchKey]; b != nil {
			delete(s.batches, end.BatchKey)
			b.settle(outcomeOf(end))
		}
	}
	s.retired = s.retired || message.GoAway
	s.endIfDone()
	return work
}

func (s *stream) send(b *batch, start *pb.StartBatch, sizeBytes int) {
	s.lastKey++
	start.BatchKey, b.key = s.lastKey, s.lastKey
	s.batches[b.key], b.stream, b.cancelSent = b, s, false
	message := s.outbox.message(sizeBytes)
	message.Starts = append(message.Starts, start)
}

func (s *stream) sendResult(key uint64, result *pb.ToolResult) {
	// Each attempt has its own key for the call, and the writer reads the result without the lock.
	result = proto.CloneOf(result)
	result.CallKey = key
	message := s.outbox.message(proto.Size(result))
	message.Results = append(message.Results, result)
}

func (s *stream) cancel(b *batch) {
	if b.cancelSent {
		return
	}
	b.cancelSent = true
	key, message := b.key, s.outbox.message(0)
	message.Cancels = append(message.Cancels, key)
	s.endUnless(func() bool { return s.batches[key] == nil }, cancelPatience, "did not answer a cancel")
}

func (s *stream) close() {
	s.retired = true
	for _, b := range s.batches {
		s.cancel(b)
	}
	s.endIfDone()
}

func (s *stream) endUnless(answered func() bool, patience time.Duration, problem string) {
	time.AfterFunc(patience, func() {
		s.d.mu.Lock()
		defer s.d.mu.Unlock()
		if !answered() {
			s.end(refuse(ErrUnavailable, "%s %s", s.d.channel.address, problem))
		}
	})
}

func (s *stream) endIfDone() {
	if s.retired && len(s.batches) == 0 {
		s.end(refuse(ErrUnavailable, "the stream was closed"))
	}
}

func (s *stream) end(why *Error) {
	if s.failure != nil {
		return
	}
	s.failure, s.retired = why, true
	s.abort()
	if s.listing == nil {
		close(s.opened)
	}
	var over []*running
	for _, call := range s.calls {
		call.stream = nil
		// A call with a place in an open batch goes on, for the next attempt to pick up.
		if call.place == nowhere || call.batch.stream != s {
			call.interrupt()
			over = append(over, call)
		}
	}
	for _, b := range s.batches {
		b.settle(outcome{why: why, lost: true})
	}
	s.batches, s.calls = nil, nil
	go s.windUp(over)
}

func (s *stream) windUp(calls []*running) {
	awaitStop(calls)
	s.users.Wait()
	s.conn.Close()
	s.d.mu.Lock()
	delete(s.d.streams, s)
	s.d.mu.Unlock()
	close(s.closed)
}
