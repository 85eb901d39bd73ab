package toolwave

import (
	"encoding/json"
	"strings"
	"time"

	pb "toolwave/toolwavepb"
)

// Status is how a call ended. dispatcher.proto describes each.
type Status string

const (
	StatusOK        Status = "ok"
	StatusFailed    Status = "failed"
	StatusInvalid   Status = "invalid"
	StatusSkipped   Status = "skipped"
	StatusTimedOut  Status = "timed_out"
	StatusCancelled Status = "cancelled"
	StatusUnknown   Status = "unknown"

	// These two are only in a [Progress].
	StatusQueued  Status = "queued"
	StatusRunning Status = "running"
)

// Result is the outcome of a whole batch.
type Result struct {
	// OK says that every call succeeded.
	OK bool
	// Answer is the list of messages to append for a turn, and otherwise a [StepsResult].
	Answer json.RawMessage
	// Calls has exactly one result for each call, in the model's order.
	Calls []CallResult
	Total time.Duration
}

// CallResult is what became of one call. dispatcher.proto describes the fields.
type CallResult struct {
	ID      string
	Tool    string
	Status  Status
	Started bool
	// Text is what the model is shown, and Chars its length before clipping.
	Text  string
	Chars int
	// OutputHandle is set if the text was clipped. Give it to [Dispatcher.ReadOutput].
	OutputHandle string
	Structured   json.RawMessage
	Images       []Image
	ExitCode     *int
	ErrorName    string
	ErrorCode    string
	// CausedBy is the index of the call for which this one was skipped or interrupted.
	CausedBy *int
	// Start is counted from the batch's arrival.
	Start, Duration time.Duration
}

// StepsResult is the result of run_tools or run_parallel. As JSON, it is fit to show a model.
type StepsResult struct {
	OK      bool         `json:"ok"`
	TotalMs int          `json:"totalMs"`
	Via     string       `json:"via"`
	Steps   []StepResult `json:"steps"`
}

// StepResult is what became of one step or task.
type StepResult struct {
	Index      int             `json:"index"`
	Label      string          `json:"label"`
	Tool       string          `json:"tool"`
	OK         bool            `json:"ok"`
	Skipped    bool            `json:"skipped"`
	Status     Status          `json:"status"`
	Ms         int             `json:"ms"`
	Chars      int             `json:"chars"`
	Summary    string          `json:"summary"`
	Structured json.RawMessage `json:"structured,omitempty"`
	Images     []Image         `json:"images,omitempty"`
}

// Progress says that a call has been queued, has started or has ended.
type Progress struct {
	Index  int
	Tool   string
	Title  string
	Status Status
	At     time.Duration
	// Text has the two ends of its output, once it has ended.
	Text string
}

// PlannedCall is one call's place in a plan.
type PlannedCall struct {
	ID    string
	Tool  string
	Title string
	// Wave counts from 0, and is nil if the call would not run.
	Wave *int
	// Reason says why it waits or would not run, and WaitsFor is the index of the call it names.
	Reason        string
	WaitsFor      *int
	Reads, Writes []string
}

func resultOf(response *pb.RunBatchResponse) *Result {
	calls := make([]CallResult, len(response.Results))
	for i, r := range response.Results {
		calls[i] = CallResult{
			ID: r.Id, Tool: r.Tool, Status: statusOf(r.Status), Started: r.Started,
			Text: r.Text, Chars: int(r.Chars), OutputHandle: r.OutputHandle,
			ExitCode: optional(r.ExitCode), ErrorName: r.ErrorName, ErrorCode: r.ErrorCode,
			CausedBy: optional(r.CausedBy), Start: duration(r.StartMs), Duration: duration(r.DurationMs),
		}
		if r.StructuredJson != "" {
			calls[i].Structured = json.RawMessage(r.StructuredJson)
		}
		for _, image := range r.Images {
			calls[i].Images = append(calls[i].Images, Image{image.MediaType, image.Data})
		}
	}
	return &Result{response.Ok, json.RawMessage(response.AnswerJson), calls, duration(response.TotalMs)}
}

func progressOf(report *pb.Progress) Progress {
	status := StatusQueued
	if report.Status != pb.Status_STATUS_UNSPECIFIED {
		status = statusOf(report.Status)
	} else if report.Started {
		status = StatusRunning
	}
	return Progress{int(report.Index), report.Tool, report.Title, status, duration(report.AtMs), report.Text}
}

func plannedOf(c *pb.PlannedCall) PlannedCall {
	return PlannedCall{c.Id, c.Tool, c.Title, optional(c.Wave), c.Reason, optional(c.WaitsFor), c.Reads, c.Writes}
}

func statusOf(status pb.Status) Status {
	return Status(strings.ToLower(strings.TrimPrefix(status.String(), "STATUS_")))
}

func duration(ms uint32) time.Duration { return time.Duration(ms) * time.Millisecond }

func optional[T int32 | uint32](n *T) *int {
	if n == nil {
		return nil
	}
	return new(int(*n))
}
