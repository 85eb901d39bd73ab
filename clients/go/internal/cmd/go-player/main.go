// Command go-player plays one scenario: go-player ADDRESS < scenario.json.
// tests/clients/player.py describes the input and the output.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"toolwave"
)

type scenario struct {
	Turn, Steps, Tasks json.RawMessage
	Stream             []json.RawMessage
	Tools              []toolwave.Tool
	Deny               []string
	Traceparent        string
	OnFailure          toolwave.OnFailure `json:"on_failure"`
	CallTimeoutMs      time.Duration      `json:"call_timeout_ms"`
	ReconnectS         *float64           `json:"reconnect_s"`
	RequestID          string             `json:"request_id"`
}

type action struct {
	Log, Signal string
	Cancel      bool
	Ms          time.Duration
	Nested      json.RawMessage
	Fail, Crash *string
	Text        *string
	Repeat      *int
}

type player struct {
	d      *toolwave.Dispatcher
	cancel context.CancelFunc
	mu     sync.Mutex
	runs   []string
}

func (p *player) act(ctx context.Context, a action) (string, error) {
	p.mu.Lock()
	if a.Log != "" {
		p.runs = append(p.runs, a.Log)
	}
	if a.Signal != "" {
		say(map[string]any{"signal": a.Signal})
	}
	p.mu.Unlock()
	if a.Cancel {
		p.cancel()
	}
	select {
	case <-time.After(a.Ms * time.Millisecond):
	case <-ctx.Done():
		return "", ctx.Err()
	}
	switch {
	case a.Nested != nil:
		result, err := p.d.RunTools(ctx, a.Nested, nil)
		if err != nil {
			return "", err
		}
		return result.Steps[0].Summary, nil
	case a.Fail != nil:
		return "", errors.New(*a.Fail)
	case a.Crash != nil:
		panic(*a.Crash)
	}
	return strings.Repeat(*cmp.Or(a.Text, new("done")), *cmp.Or(a.Repeat, new(1))), nil
}

func (s *scenario) input() toolwave.Input {
	switch {
	case s.Stream != nil:
		return toolwave.Events(func(yield func(json.RawMessage, error) bool) {
			for _, event := range s.Stream {
				if !yield(event, nil) {
					return
				}
			}
		})
	case s.Steps != nil:
		return toolwave.Steps(s.Steps)
	case s.Tasks != nil:
		return toolwave.Tasks(s.Tasks)
	}
	return toolwave.Turn(s.Turn)
}

func (s *scenario) runOptions() *toolwave.RunOptions {
	options := &toolwave.RunOptions{
		OnFailure: s.OnFailure, CallTimeout: s.CallTimeoutMs * time.Millisecond,
		RequestID: s.RequestID, Traceparent: s.Traceparent,
	}
	if s.Deny != nil {
		options.Approve = func(_ context.Context, call toolwave.Call) error {
			if slices.Contains(s.Deny, call.ID) {
				return errors.New("")
			}
			return nil
		}
	}
	return options
}

func play(address string, s *scenario) (any, error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	p, options := &player{cancel: cancel, runs: []string{}}, &toolwave.Options{}
	for _, tool := range s.Tools {
		tool.Schema = json.RawMessage(`{"type": "object"}`)
		options.Tools = append(options.Tools, toolwave.Typed(tool, p.act))
	}
	if s.ReconnectS != nil {
		options.Reconnect = cmp.Or(time.Duration(*s.ReconnectS*float64(time.Second)), -1)
	}
	var err error
	if p.d, err = toolwave.Connect(ctx, address, options); err != nil {
		return nil, err
	}
	defer p.d.Close()
	result, err := p.d.Run(ctx, s.input(), s.runOptions())
	if err != nil {
		return nil, err
	}
	calls := []any{}
	for _, c := range result.Calls {
		calls = append(calls, map[string]any{
			"id": c.ID, "status": c.Status, "started": c.Started, "text": c.Text, "chars": c.Chars,
		})
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return map[string]any{"ok": result.OK, "answer": result.Answer, "calls": calls, "runs": p.runs}, nil
}

func say(value any) {
	if err := json.NewEncoder(os.Stdout).Encode(value); err != nil {
		log.Fatal(err)
	}
}

func main() {
	var s scenario
	if len(os.Args) != 2 {
		log.Fatal("usage: go-player ADDRESS < scenario.json")
	}
	if err := json.NewDecoder(os.Stdin).Decode(&s); err != nil {
		log.Fatal(err)
	}
	outcome, err := play(os.Args[1], &s)
	if refusal, ok := errors.AsType[*toolwave.Error](err); ok {
		outcome = map[string]any{"error": refusal.Reason, "message": refusal.Message}
	} else if err != nil {
		log.Fatal(err)
	}
	say(outcome)
}
