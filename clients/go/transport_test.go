package toolwave_test

import (
	"bytes"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"toolwave"
)

const (
	hello = `{"model": "m", "max_tokens": 9, "stream": true, "messages": [{"role": "user", "content": "Hello."}]}`
	// The scripted backend's summary.
	notes = "The private notes."
)

// An agent calls the scripted backend through a Transport, and sees what really goes out.
type agent struct {
	t      *testing.T
	budget *toolwave.Budget
	client *http.Client
	log    journal
	sent   []string
	keys   []string
	// script answers in the backend's place, if it returns a response or an error.
	script func(request *http.Request, body string) (*http.Response, error)
}

func newAgent(t *testing.T, address string) *agent {
	a := &agent{t: t}
	a.budget = must(toolwave.NewBudget(address, &toolwave.BudgetOptions{Logger: slog.New(slog.NewTextHandler(&a.log, nil))}))
	t.Cleanup(func() { a.budget.Close() })
	a.client = &http.Client{Transport: &toolwave.Transport{Budget: a.budget, Base: a, Session: t.Name()}}
	return a
}

func (a *agent) RoundTrip(request *http.Request) (*http.Response, error) {
	body := must(io.ReadAll(request.Body))
	request.Body = io.NopCloser(bytes.NewReader(body))
	a.sent, a.keys = append(a.sent, string(body)), append(a.keys, request.Header.Get("Idempotency-Key"))
	if a.script != nil {
		if response, err := a.script(request, string(body)); response != nil || err != nil {
			return response, err
		}
	}
	return http.DefaultTransport.RoundTrip(request)
}

func (a *agent) post(path, body string) string {
	request := must(http.NewRequest("POST", given(a.t, "BACKEND")+path, strings.NewReader(body)))
	request.Header.Set("Authorization", "Bearer k")
	request.Header.Set("Idempotency-Key", "mine")
	response := must(a.client.Do(request))
	defer response.Body.Close()
	equal(a.t, response.StatusCode, 200)
	return string(must(io.ReadAll(response.Body)))
}

func (a *agent) last() string { return a.sent[len(a.sent)-1] }

func longHistory(t *testing.T) string { return string(must(os.ReadFile(given(t, "LONG_HISTORY")))) }

func TestModelCallsAreMeasuredAndOthersPass(t *testing.T) {
	a := newAgent(t, given(t, "SERVER"))
	whole := strings.Replace(hello, "true", "false", 1)
	contains(t, a.post("/v1/chat/completions", hello), "data: [DONE]")
	contains(t, a.post("/v1/messages", hello), "message_stop")
	contains(t, a.post("/v1/chat/completions", whole), `"content": "ok"`)
	contains(t, a.post("/v1/messages/count_tokens", whole), "input_tokens")
	contains(t, a.post("/v1/models", "no JSON"), `"id": "m"`)
	equal(t, a.sent, []string{hello, hello, whole, whole, "no JSON"})

	session := must(a.budget.Report(t.Context(), t.Name())).Sessions[0]
	var timed []bool
	for _, turn := range session.Turns {
		equal(t, turn.Measurement.GetInputTokens(), uint64(len("userHello.")/4+1))
		timed = append(timed, turn.Measurement.TtftMs != nil)
	}
	equal(t, timed, []bool{true, true, false})
	equal(t, "http://"+session.Standing.Route, given(t, "BACKEND"))
	equal(t, a.log.String(), "")
	_, err := a.budget.Report(t.Context(), "nobody")
	refused(t, err, toolwave.ErrSessionNotFound, "")
}

func TestALongHistoryIsCompactedOnce(t *testing.T) {
	a, long := newAgent(t, given(t, "SERVER")), longHistory(t)
	a.post("/v1/chat/completions", long)
	equal(t, a.keys, []string{"", "mine"})
	contains(t, a.last(), notes)
	equal(t, len(a.last()) < len(long)*2/3, true)
	contains(t, a.log.String(), "ceiling.limit=4000")
	contains(t, a.log.String(), "compacted ")

	a.post("/v1/chat/completions", long)
	equal(t, len(a.sent), 3)
	contains(t, a.last(), notes)
	equal(t, len(must(a.budget.Report(t.Context(), t.Name())).Sessions[0].Turns), 2)

	a.script = func(_ *http.Request, body string) (*http.Response, error) {
		if strings.Contains(body, notes) {
			return &http.Response{StatusCode: 400, Body: http.NoBody}, nil
		}
		return nil, nil
	}
	a.post("/v1/chat/completions", long)
	equal(t, a.last() == long, true)
}

func TestASummaryThatHangsLeavesTimeForTheCall(t *testing.T) {
	a, long := newAgent(t, given(t, "SERVER")), longHistory(t)
	a.client.Timeout = 8 * time.Second
	a.script = func(request *http.Request, body string) (*http.Response, error) {
		if body != long {
			<-request.Context().Done()
		}
		return nil, request.Context().Err()
	}
	contains(t, a.post("/v1/chat/completions", long), "data: [DONE]")
	equal(t, len(a.sent), 2)
}

func TestTheCallGoesOnWhenTheServiceIsDown(t *testing.T) {
	down := newRelay(t, given(t, "SERVER"))
	down.Close()
	a := newAgent(t, down.Addr().String())
	for range 3 {
		contains(t, a.post("/v1/chat/completions", hello), "data: [DONE]")
	}
	equal(t, strings.Count(a.log.String(), "going on unmeasured"), 1)
	_, err := a.budget.Report(t.Context(), "")
	refused(t, err, toolwave.ErrUnavailable, "toolwave serve")
}
