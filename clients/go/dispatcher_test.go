package toolwave_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"toolwave"
)

func TestSchemasComeFromTheStructAndAreEnforced(t *testing.T) {
	d := connect(t, writer(echo))
	schemas := asText(must(d.ToolSchemas(toolwave.Anthropic)))
	for _, part := range []string{`"description":"which thing"`, `"required":["name"]`, `"run_tools"`} {
		contains(t, schemas, part)
	}
	contains(t, d.Policy(), "run_tools")
	result := must(d.RunTools(t.Context(), []toolwave.Step{
		{Tool: "save", Arguments: map[string]int{"name": 1}, Label: "bad"},
		{Tool: "save", Arguments: thing{Name: "a"}, After: []string{"bad"}},
		{Tool: "save", Arguments: thing{Name: "b"}},
	}, nil))
	equal(t, result.Steps[0].Status, toolwave.StatusInvalid)
	equal(t, result.Steps[1].Skipped, true)
	equal(t, result.Steps[2].Summary, "b")
}

type sdkReply struct{ Unsent string }

func (sdkReply) RawJSON() string { return `{"role":"assistant","content":"hi","n":9007199254740993}` }

func TestAnSDKsReplyIsSentAsItCame(t *testing.T) {
	messages := must(connect(t).RunTurn(t.Context(), sdkReply{}, nil))
	equal(t, asText(messages), "["+sdkReply{}.RawJSON()+"]")
}

func TestWhateverAToolDoesItsCallHasAResult(t *testing.T) {
	png := toolwave.Image{MediaType: "image/png", Data: []byte("\x89PNG\r\n\x1a\n")}
	d := connect(t, reader(func(_ context.Context, it thing) (any, error) {
		switch it.Name {
		case "panic":
			panic("bug")
		case "exit":
			runtime.Goexit()
		case "huge":
			return make([]byte, 64<<20), nil
		}
		return map[string]any{
			"value": map[string]any{"a<b": 1 << 60}, "bytes": "a\xffb", "image": png, "nojson": echo,
			"status": toolwave.Output{Text: "no", ExitCode: 3},
		}[it.Name], nil
	}))
	result := must(d.Run(t.Context(), chat("load panic", "load exit", "load huge", "load status",
		"load value", "load bytes", "load image", "load nojson", "load nothing"), nil))
	equal(t, statuses(result), "failed failed failed failed ok ok ok ok ok")
	for index, part := range []string{"panicked: bug", "ended its goroutine", "64 MiB", "no",
		`{"a<b":1152921504606846976}`, "a\uFFFDb", "image", "no JSON", "no output"} {
		contains(t, result.Calls[index].Text, part)
	}
	equal(t, result.Calls[3].ExitCode, new(3))
	equal(t, string(result.Calls[4].Structured), result.Calls[4].Text)
	equal(t, result.Calls[6].Images, []toolwave.Image{png})

	steps := []toolwave.Step{{Tool: "load", Arguments: thing{Name: "status"}}, {Tool: "load", Arguments: thing{Name: "image"}}}
	lenient := must(d.RunTools(t.Context(), steps, &toolwave.RunOptions{ExitCodeIsError: new(false)}))
	equal(t, lenient.OK, true)
	equal(t, lenient.Steps[1].Images, []toolwave.Image{png})
}

func TestAWaveRunsAtOnce(t *testing.T) {
	var all sync.WaitGroup
	all.Add(3)
	d := connect(t, writer(func(context.Context, thing) (string, error) {
		all.Done()
		all.Wait()
		return "met", nil
	}))
	options := &toolwave.RunOptions{CallTimeout: 20 * time.Second}
	equal(t, statuses(must(d.Run(t.Context(), chat("save a", "save b", "save c"), options))), "ok ok ok")
}

func TestPlanReadOutputAndProgress(t *testing.T) {
	long := strings.Repeat("é", 1000) + "middle" + strings.Repeat("é", 1000)
	d := connect(t, writer(echo), reader(func(context.Context, thing) (string, error) { return long, nil }))
	plan := must(d.Plan(t.Context(), chat("save a", "load a", "nope a"), nil))
	equal(t, []*int{plan[0].Wave, plan[1].Wave, plan[1].WaitsFor, plan[2].Wave}, []*int{new(0), new(1), new(0), nil})

	var heard []toolwave.Status
	options := &toolwave.RunOptions{PerCallChars: 400, OnProgress: func(report toolwave.Progress) {
		if report.Index == 1 {
			heard = append(heard, report.Status)
		}
		panic("a listener's bug")
	}}
	call := must(d.Run(t.Context(), chat("save a", "load a"), options)).Calls[1]
	equal(t, heard, []toolwave.Status{toolwave.StatusQueued, toolwave.StatusRunning, toolwave.StatusOK})
	equal(t, must(d.ReadOutput(t.Context(), call.OutputHandle, 1000, 6)), "middle")
	_, err := d.ReadOutput(t.Context(), "nothing", 0, 0)
	refused(t, err, toolwave.ErrOutputNotFound, "")
}

func TestApprovalAsksInOrderAndDropsWhatIsMoot(t *testing.T) {
	d := connect(t, writer(echo))
	var asked []string
	options := &toolwave.RunOptions{Approve: func(_ context.Context, call toolwave.Call) error {
		asked = append(asked, call.ID)
		switch must(decoded(call.Arguments)).Name {
		case "no":
			return errors.New("not today")
		case "panic":
			panic("bug")
		}
		return nil
	}}
	result := must(d.Run(t.Context(), chat("save no", "save panic", "save yes"), options))
	equal(t, statuses(result), "failed failed ok")
	contains(t, result.Calls[0].Text, "not today")
	equal(t, asked, []string{"c0", "c1", "c2"})

	asked, options.OnFailure = nil, toolwave.Stop
	steps := []toolwave.Step{{Tool: "save", Arguments: thing{Name: "no"}}, {Tool: "save", Arguments: thing{Name: "yes"}}}
	equal(t, statuses(must(d.Run(t.Context(), toolwave.Steps(steps), options))), "failed skipped")
	equal(t, len(asked), 1)
}

func decoded(arguments json.RawMessage) (it thing, err error) {
	err = json.Unmarshal(arguments, &it)
	return it, err
}

type userKey struct{}

func TestANestedBatchInheritsAndNeverWaitsForItsParent(t *testing.T) {
	var d *toolwave.Dispatcher
	d = connect(t, toolwave.Typed(toolwave.Tool{Name: "subagent", Exclusive: new(true)},
		func(ctx context.Context, task toolwave.Task) (string, error) {
			if call, _ := toolwave.CallFrom(ctx); task.Prompt == "inner" {
				return fmt.Sprint(call.Session, " ", ctx.Value(userKey{})), nil
			}
			inner := must(d.RunTools(ctx, []toolwave.Step{{Tool: "subagent", Arguments: toolwave.Task{Prompt: "inner"}}}, nil))
			return inner.Via + " " + inner.Steps[0].Summary, nil
		}))
	asked := 0
	options := &toolwave.RunOptions{Session: "s1", Approve: func(context.Context, toolwave.Call) error { asked++; return nil }}
	ctx := context.WithValue(t.Context(), userKey{}, "ann")
	result := must(d.RunParallel(ctx, []toolwave.Task{{Prompt: "outer"}}, options))
	equal(t, result.Steps[0].Summary, "nested s1 ann")
	equal(t, asked, 2)
}

func TestNothingStartsAfterACancel(t *testing.T) {
	var ran journal
	d := connect(t, writer(func(ctx context.Context, it thing) (string, error) {
		fmt.Fprint(&ran, it.Name)
		ctx.Value(userKey{}).(context.CancelFunc)()
		return "done", nil
	}))
	for range 50 {
		ctx, cancel := context.WithCancel(t.Context())
		ctx = context.WithValue(ctx, userKey{}, cancel)
		equal(t, must(d.Run(ctx, chat("save a", "save a"), nil)).Calls[1].Started, false)
		equal(t, statuses(must(d.Run(ctx, chat("save b"), nil))), "cancelled")
	}
	equal(t, ran.String(), strings.Repeat("a", 50))
}

func TestCloseAnswersOpenBatchesAndLeavesNothingBehind(t *testing.T) {
	started, results := make(chan struct{}), make(chan *toolwave.Result)
	d := connect(t, writer(func(ctx context.Context, _ thing) (string, error) {
		close(started)
		<-ctx.Done()
		return "", ctx.Err()
	}))
	go func() { results <- must(d.Run(t.Context(), chat("save a", "save a"), nil)) }()
	<-started
	d.Close()
	equal(t, statuses(<-results), "cancelled cancelled")
	_, err := d.Run(t.Context(), chat(), nil)
	refused(t, err, toolwave.ErrUnavailable, "closed")

	stacks := make([]byte, 1<<20)
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		all := string(stacks[:runtime.Stack(stacks, true)])
		if !strings.Contains(all, "toolwave.(") && !strings.Contains(all, "grpc") {
			break
		} else if time.Now().After(deadline) {
			t.Fatal(all)
		}
	}
}

func TestAStreamedTurn(t *testing.T) {
	loaded := make(chan struct{}, 1)
	var saved journal
	d := connect(t,
		reader(func(context.Context, thing) (string, error) { loaded <- struct{}{}; return "read", nil }),
		writer(func(context.Context, thing) (int, error) { return fmt.Fprint(&saved, "saved") }))
	start := chunk(nil, toolCall(0, "load a"), toolCall(1, "save a"))
	play := func(ctx context.Context, end func(*io.PipeWriter)) (*toolwave.Result, error) {
		body, model := io.Pipe()
		go func() {
			fmt.Fprintf(model, "data: %s\n\n", asText(start))
			<-loaded
			end(model)
		}()
		return d.Run(ctx, toolwave.SSE(body), nil)
	}

	_, err := play(t.Context(), func(model *io.PipeWriter) { model.CloseWithError(io.ErrUnexpectedEOF) })
	equal(t, errors.Is(err, io.ErrUnexpectedEOF), true)

	ctx, cancel := context.WithCancel(t.Context())
	result := must(play(ctx, func(model *io.PipeWriter) { cancel(); model.CloseWithError(ctx.Err()) }))
	equal(t, []any{result.OK, result.Calls[1].Started, saved.String()}, []any{false, false, ""})

	result = must(play(t.Context(), func(model *io.PipeWriter) {
		fmt.Fprintf(model, "data: %s\n\ndata: [DONE]\n\n", asText(chunk("tool_calls")))
		model.Close()
	}))
	equal(t, []string{statuses(result), saved.String()}, []string{"ok ok", "saved"})
}

func TestARequestIDRunsOnce(t *testing.T) {
	runs, options := 0, &toolwave.RunOptions{RequestID: rand.Text()}
	tool := writer(func(context.Context, thing) (int, error) { runs++; return runs, nil })
	for range 2 {
		equal(t, must(connect(t, tool).Run(t.Context(), chat("save a"), options)).Calls[0].Text, "1")
	}
	_, err := connect(t, tool).Run(t.Context(), chat("save b"), options)
	refused(t, err, toolwave.ErrRequestIDReused, "")
}

func TestABatchJoinsTheContextsTrace(t *testing.T) {
	span := trace.SpanContextConfig{SpanID: trace.SpanID{1}, TraceFlags: trace.FlagsSampled}
	rand.Read(span.TraceID[:])
	ctx := trace.ContextWithSpanContext(t.Context(), trace.NewSpanContext(span))
	must(connect(t, writer(echo)).Run(ctx, chat("save a"), nil))
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		if strings.Contains(string(must(os.ReadFile(given(t, "SERVER_LOG")))), span.TraceID.String()) {
			break
		} else if time.Now().After(deadline) {
			t.Fatal("the server never logged the trace")
		}
	}
}

func TestBadInputIsRefusedAndSparesTheStream(t *testing.T) {
	d := connect(t, writer(echo))
	for _, each := range []struct {
		input   toolwave.Input
		options toolwave.RunOptions
		reason  toolwave.Reason
		words   string
	}{
		{input: toolwave.Input{}, reason: toolwave.ErrEmptyBatch, words: "Turn"},
		{input: toolwave.Steps([]toolwave.Step(nil)), reason: toolwave.ErrEmptyBatch},
		{input: toolwave.Turn("{"), reason: toolwave.ErrInvalidJSON},
		{input: toolwave.Turn("\"\xff\""), reason: toolwave.ErrInvalidJSON, words: "UTF-8"},
		{input: toolwave.Turn(echo), reason: toolwave.ErrInvalidJSON, words: "plain values"},
		{input: toolwave.Turn(make([]byte, 64<<20)), reason: toolwave.ErrTooLarge, words: "split"},
		{chat(), toolwave.RunOptions{OnFailure: "halt"}, toolwave.ErrInvalidRequest, "Protect"},
		{chat(), toolwave.RunOptions{CallTimeout: -1}, toolwave.ErrInvalidRequest, "negative"},
		{chat(), toolwave.RunOptions{Session: "\xff"}, toolwave.ErrInvalidRequest, "UTF-8"},
	} {
		_, err := d.Run(t.Context(), each.input, &each.options)
		refused(t, err, each.reason, each.words)
	}
	_, err := d.ToolSchemas("gemini")
	refused(t, err, toolwave.ErrUnknownFormat, "Anthropic")
	equal(t, must(d.Run(t.Context(), chat("save a"), nil)).OK, true)
}

func TestBadToolsAndSettingsAreRefused(t *testing.T) {
	for words, tools := range map[string][]toolwave.Tool{
		"two tools":        {writer(echo), writer(echo)},
		"no function":      {{Name: "idle"}},
		"make that a":      {toolwave.Typed(toolwave.Tool{Name: "n"}, func(context.Context, int) (int, error) { return 0, nil })},
		"drop one of them": {toolwave.Typed(toolwave.Tool{Name: "n", ReadOnly: true, Writes: []string{"a"}}, echo)},
		"two words":        {toolwave.Typed(toolwave.Tool{Name: "two words"}, echo)},
	} {
		_, err := toolwave.Connect(t.Context(), given(t, "SERVER"), &toolwave.Options{Tools: tools})
		refused(t, err, toolwave.ErrInvalidTool, words)
	}
	_, err := toolwave.Connect(t.Context(), "http://"+given(t, "SERVER"), nil)
	refused(t, err, toolwave.ErrInvalidSetting, "HOST:PORT")
	_, err = toolwave.Connect(t.Context(), given(t, "SERVER"), &toolwave.Options{Access: toolwave.Access{Token: "wrong"}})
	refused(t, err, toolwave.ErrUnauthenticated, "TOOLWAVE_TOKEN")

	t.Setenv("TOOLWAVE_TLS_CA", filepath.Join(t.TempDir(), "missing.pem"))
	_, err = toolwave.Connect(t.Context(), given(t, "SERVER"), nil)
	refused(t, err, toolwave.ErrInvalidSetting, "missing.pem")
	must(toolwave.Connect(t.Context(), given(t, "SERVER"), &toolwave.Options{Access: toolwave.Access{Plaintext: true}})).Close()
}
