package toolwave

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"

	pb "toolwave/toolwavepb"
)

const (
	budgetDeadline = 5 * time.Second
	// How long a service that is down is left alone, so that no step keeps waiting for it.
	budgetRest = 5 * time.Second
)

// BudgetOptions configure a [Budget].
type BudgetOptions struct {
	Access Access
	// Logger gets the trips and compactions. It is [slog.Default] if nil.
	Logger *slog.Logger
}

// Budget is a connection to a budget service, for a [Transport]. Any number of goroutines may use it.
type Budget struct {
	channel *channel
	conn    *grpc.ClientConn
	client  pb.BudgetClient
	log     *slog.Logger

	mu sync.Mutex
	// records are those on their way, with their sessions.
	records   map[chan struct{}]string
	failing   bool
	restUntil time.Time
	closed    bool
}

// NewBudget connects on first use, so the service need not be up. The options may be nil.
func NewBudget(address string, options *BudgetOptions) (*Budget, error) {
	options = cmp.Or(options, &BudgetOptions{})
	channel, err := newChannel(address, "budget service", options.Access)
	if err != nil {
		return nil, err
	}
	conn, why := channel.dial()
	if why != nil {
		return nil, why
	}
	return &Budget{
		channel: channel, conn: conn, client: pb.NewBudgetClient(conn),
		log: cmp.Or(options.Logger, slog.Default()), records: map[chan struct{}]string{},
	}, nil
}

// Close waits for the records on their way. Later model calls go unmeasured.
func (b *Budget) Close() error {
	b.mu.Lock()
	again := b.closed
	b.closed = true
	b.mu.Unlock()
	if again {
		return nil
	}
	b.awaitRecords(context.Background(), nil)
	return b.conn.Close()
}

// Report shows one session or, if that is empty, the latest ones. budget.proto describes the fields.
func (b *Budget) Report(ctx context.Context, session string) (*pb.GetReportResponse, error) {
	b.awaitRecords(ctx, nil)
	limited, stop := context.WithTimeout(ctx, budgetDeadline)
	defer stop()
	report, err := b.client.GetReport(limited, &pb.GetReportRequest{Session: valid(session)})
	return report, b.channel.explainFor(ctx, err)
}

// before checks a request. It returns the body to send in its place, if it has been compacted.
func (b *Budget) before(ctx context.Context, request *pb.ModelRequest, post func([]byte, time.Duration) *pb.RawReply) []byte {
	b.awaitRecords(ctx, &request.Session)
	b.mu.Lock()
	usable := b.usable()
	b.mu.Unlock()
	if !usable {
		return nil
	}
	checked := b.try(ctx, b.client.CheckBudget, &pb.CheckBudgetRequest{Request: request})
	b.logTrips(checked.GetStanding())
	for asked := (&pb.CompactRequest{Request: request}); checked.GetCompact(); {
		step := b.try(ctx, b.client.Compact, asked)
		if step == nil {
			break
		}
		if len(step.SummaryRequest) == 0 {
			if step.Note != "" {
				b.log.Warn("toolwave: "+step.Note, where(checked.Standing)...)
			}
			return step.Body
		}
		asked.SummaryReplies = append(asked.SummaryReplies, post(step.SummaryRequest, duration(step.SummaryTimeoutMs)))
	}
	return checked.GetBody()
}

// after records a model call in the background.
func (b *Budget) after(record *pb.RecordRequestRequest) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.usable() {
		return
	}
	done := make(chan struct{})
	b.records[done] = record.Request.Session
	go func() {
		b.try(context.Background(), b.client.RecordRequest, record)
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.records, done)
		close(done)
	}()
}

func (b *Budget) usable() bool { return !b.closed && time.Now().After(b.restUntil) }

// awaitRecords waits for those of one session or, if that is nil, of all.
func (b *Budget) awaitRecords(ctx context.Context, session *string) {
	var records []chan struct{}
	b.mu.Lock()
	for done, name := range b.records {
		if session == nil || name == *session {
			records = append(records, done)
		}
	}
	b.mu.Unlock()
	for _, done := range records {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}

// try returns nil if the RPC fails, and logs the first of a run of failures.
func (b *Budget) try[Request, Response any](
	ctx context.Context,
	rpc func(context.Context, *Request, ...grpc.CallOption) (*Response, error), request *Request,
) *Response {
	limited, stop := context.WithTimeout(ctx, budgetDeadline)
	defer stop()
	response, err := rpc(limited, request)
	if errors.Is(ctx.Err(), context.Canceled) {
		return response
	}
	b.mu.Lock()
	first := !b.failing
	b.failing = err != nil
	b.mu.Unlock()
	if err == nil {
		return response
	}
	why := b.channel.explain(err)
	if slices.Contains([]Reason{ErrUnavailable, ErrStoreUnavailable, ErrUnauthenticated}, why.Reason) {
		b.mu.Lock()
		b.restUntil = time.Now().Add(budgetRest)
		b.mu.Unlock()
	}
	if first {
		b.log.Warn("toolwave: going on unmeasured", "cause", why.Message)
	}
	return nil
}

func (b *Budget) logTrips(standing *pb.Standing) {
	var facts []any
	for _, check := range standing.GetChecks() {
		if check.Tripped {
			facts = append(facts, slog.Group(check.Name, "value", check.GetValue(), "limit", check.Limit))
		}
	}
	if facts == nil {
		return
	}
	if cost := standing.Compaction; cost != nil {
		facts = append(facts, slog.Group("compacting",
			"way", cost.Way, "ms", int64(cost.Ms), "tokens_after", cost.TokensAfter))
	}
	b.log.Warn("toolwave: a budget check tripped", append(where(standing), facts...)...)
}

func where(standing *pb.Standing) []any {
	return []any{"route", standing.GetRoute(), "session", standing.GetSession()}
}
