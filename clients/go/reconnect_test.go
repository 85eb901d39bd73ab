package toolwave_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"toolwave"
)

func TestNoCallRunsTwiceWhenConnectionsBreak(t *testing.T) {
	relay := newRelay(t, given(t, "SERVER"))
	var ran journal
	d := connectTo(t, relay.Addr().String(), writer(func(ctx context.Context, it thing) (string, error) {
		call, _ := toolwave.CallFrom(ctx)
		fmt.Fprintf(&ran, "[%s %s]", it.Name, call.ID)
		if call.ID == "c1" {
			relay.drop()
		}
		return call.ID, nil
	}))
	var all sync.WaitGroup
	for n := range 6 {
		all.Go(func() {
			save := fmt.Sprint("save ", n)
			options := &toolwave.RunOptions{Approve: func(context.Context, toolwave.Call) error { return nil }}
			equal(t, statuses(must(d.Run(t.Context(), chat(save, save, save), options))), "ok ok ok")
			for index := range 3 {
				equal(t, strings.Count(ran.String(), fmt.Sprintf("[%d c%d]", n, index)), 1)
			}
		})
	}
	all.Wait()
}

func TestAStreamedTurnIsSentAgainWhole(t *testing.T) {
	relay, loaded := newRelay(t, given(t, "SERVER")), make(chan struct{})
	d := connectTo(t, relay.Addr().String(), writer(echo),
		reader(func(context.Context, thing) (string, error) { close(loaded); return "once", nil }))
	events := toolwave.Events(func(yield func(any, error) bool) {
		yield(chunk(nil, toolCall(0, "load a"), toolCall(1, "save a")), nil)
		<-loaded
		relay.drop()
		yield(chunk("tool_calls", toolCall(2, "save b")), nil)
	})
	equal(t, statuses(must(d.Run(t.Context(), events, nil))), "ok ok ok")
}

func TestAnOldStreamFinishesItsBatchesWhileNewOnesMove(t *testing.T) {
	relay := newRelay(t, given(t, "AGEING_SERVER"))
	var d *toolwave.Dispatcher
	d = connectTo(t, relay.Addr().String(), reader(echo), writer(func(ctx context.Context, _ thing) (string, error) {
		for before := relay.connections(); relay.connections() < before+2; time.Sleep(10 * time.Millisecond) {
			equal(t, must(d.Run(t.Context(), chat("load a"), nil)).OK, true)
		}
		return must(d.RunTools(ctx, []toolwave.Step{{Tool: "load", Arguments: thing{Name: "a"}}}, nil)).Via, nil
	}))
	equal(t, must(d.Run(t.Context(), chat("save a"), nil)).Calls[0].Text, "nested")
}

func TestWithNoServerLeftToolsStopAndEveryCallIsAnswered(t *testing.T) {
	relay := newRelay(t, given(t, "SERVER"))
	var log, stopped journal
	tool := writer(func(ctx context.Context, _ thing) (string, error) {
		if call, _ := toolwave.CallFrom(ctx); call.ID == "c0" {
			return "<" + strings.Repeat("é", 200_000) + ">", nil
		}
		relay.Close()
		relay.drop()
		<-ctx.Done()
		fmt.Fprint(&stopped, "stopped")
		return "", ctx.Err()
	})
	d := must(toolwave.Connect(t.Context(), relay.Addr().String(), &toolwave.Options{
		Tools: []toolwave.Tool{tool}, Reconnect: -1, Logger: slog.New(slog.NewTextHandler(&log, nil)),
	}))
	defer d.Close()
	result := must(d.Run(t.Context(), chat("save a", "save a", "save a"), nil))
	equal(t, []string{statuses(result), stopped.String()}, []string{"ok unknown cancelled", "stopped"})
	contains(t, result.Calls[0].Text, "é\n[the middle was lost with the dispatcher]\né")
	equal(t, []any{result.Calls[0].Chars, result.Calls[1].ErrorCode}, []any{200_002, "HOST_LOST"})
	contains(t, log.String(), "lost its dispatcher")
}
