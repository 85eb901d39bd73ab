package toolwave

import (
	"context"
	"sync/atomic"
	"time"

	pb "toolwave/toolwavepb"
)

const (
	// More than an item takes besides its payload.
	itemBytes = 1024
	tick      = time.Millisecond
	maxTicks  = 10
)

// An outbox gathers what the client has to say. A message costs the server far more than an item
// in it, so a whole wave goes as one.
type outbox struct {
	filled    chan struct{}
	messages  []*pb.ConnectRequest
	roomBytes int
	latest    atomic.Pointer[wave]
}

// message returns the message to add an item to.
func (o *outbox) message(payloadBytes int) *pb.ConnectRequest {
	o.roomBytes -= payloadBytes + itemBytes
	if o.roomBytes < 0 {
		o.messages = append(o.messages, &pb.ConnectRequest{})
		o.roomBytes = maxPayloadBytes - payloadBytes - itemBytes
		signal(o.filled)
	}
	return o.messages[len(o.messages)-1]
}

// A wave is the calls that came in one message.
type wave struct {
	unstarted, unended atomic.Int64
	ended              chan struct{}
}

// launch starts a wave. It needs no lock.
func (o *outbox) launch(work []func()) {
	w := &wave{ended: make(chan struct{})}
	w.unstarted.Store(int64(len(work)))
	w.unended.Store(int64(len(work)))
	if len(work) > 1 {
		o.latest.Store(w)
	}
	for _, run := range work {
		go func() {
			w.unstarted.Add(-1)
			run()
			if w.unended.Add(-1) == 0 {
				close(w.ended)
			}
		}()
	}
}

// wait returns true when there is something to take. It needs no lock.
func (o *outbox) wait(ctx context.Context) bool {
	select {
	case <-o.filled:
	case <-ctx.Done():
		return false
	}
	if w := o.latest.Swap(nil); w != nil {
		w.gather()
	}
	return true
}

// gather lets quick calls end together, or their results would trickle out as cores come free.
// A slow call delays one message by a tick, and by more only while others have yet to get a core.
func (w *wave) gather() {
	for range maxTicks {
		select {
		case <-w.ended:
			return
		case <-time.After(tick):
			if w.unstarted.Load() == 0 {
				return
			}
		}
	}
}

func (o *outbox) take() []*pb.ConnectRequest {
	messages := o.messages
	o.messages, o.roomBytes = nil, 0
	return messages
}

func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
