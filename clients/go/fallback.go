package toolwave

import (
	"cmp"
	"encoding/json"
	"errors"
	"strings"
	"unicode/utf8"

	pb "toolwave/toolwavepb"
)

// An ending is what the client knows of a call, from its own tools or from a report.
type ending struct {
	status  pb.Status
	started bool
	text    string
}

func (b *batch) knownEndings() map[int]ending {
	b.d.mu.Lock()
	defer b.d.mu.Unlock()
	known := map[int]ending{}
	for _, report := range b.reports {
		if report.Status != pb.Status_STATUS_UNSPECIFIED {
			known[int(report.Index)] = ending{report.Status, report.Started, report.Text}
		}
	}
	for at, call := range b.known {
		switch result := call.result; {
		case at.step >= 0:
		case result == nil || result.Stopped:
			known[at.index] = cmp.Or(known[at.index], ending{pb.Status_STATUS_UNKNOWN, true, lostText})
		case result.IsError:
			known[at.index] = ending{pb.Status_STATUS_FAILED, true, result.Text}
		default:
			known[at.index] = ending{pb.Status_STATUS_OK, true, result.Text}
		}
	}
	return known
}

// lastResort answers a batch that no server will, as Fallback in dispatcher.proto describes.
func lastResort(fallback *pb.Fallback, known map[int]ending) (*pb.RunBatchResponse, error) {
	response, calls := fallback.Response, int(fallback.Calls)
	response.Ok = true
	shown := make([]*pb.CallResult, calls)
	for index := range calls {
		call, found := known[index]
		response.Ok = response.Ok && call.status == pb.Status_STATUS_OK
		if !found {
			continue
		}
		result := &pb.CallResult{}
		if index < len(response.Results) {
			result = response.Results[index]
		}
		if call.status == pb.Status_STATUS_UNKNOWN {
			result.ErrorName, result.ErrorCode = "HostLostError", "HOST_LOST"
		} else if call.status != result.Status {
			result.ErrorName, result.ErrorCode = "", ""
		}
		result.Status, result.Started = call.status, call.started
		result.Text, result.Chars = clipped(call.text, int(fallback.MaxChars)), uint64(utf8.RuneCountInString(call.text))
		shown[index] = result
	}
	answer, err := patchAnswer(json.RawMessage(response.AnswerJson), response.Ok, shown)
	if err != nil {
		return nil, refuse(ErrInternal, "the dispatcher was lost, and calls may have run; its fallback cannot be read: %v", err)
	}
	response.AnswerJson = string(answer)
	return response, nil
}

// Only the objects that change are decoded, so the assistant's message stays byte for byte.
type object map[string]json.RawMessage

func (o object) set(key string, value any) { o[key], _ = marshal(value) }

func patchAnswer(answer json.RawMessage, ok bool, shown []*pb.CallResult) (json.RawMessage, error) {
	var steps object
	if json.Unmarshal(answer, &steps) == nil && steps != nil {
		patched, err := patchEnd(steps["steps"], shown, func(step object, result *pb.CallResult) {
			step.set("ok", result.Status == pb.Status_STATUS_OK)
			step.set("skipped", result.Status == pb.Status_STATUS_SKIPPED)
			step.set("status", statusOf(result.Status))
			step.set("chars", result.Chars)
			step.set("summary", result.Text)
		})
		if err != nil {
			return nil, err
		}
		steps["steps"] = patched
		steps.set("ok", ok)
		return marshal(steps)
	}
	var messages []json.RawMessage
	var last object
	if json.Unmarshal(answer, &messages) == nil && len(messages) > 0 &&
		json.Unmarshal(messages[len(messages)-1], &last) == nil && string(last["role"]) == `"user"` {
		patched, err := patchEnd(last["content"], shown, func(block object, result *pb.CallResult) {
			block.set("content", result.Text)
			block.set("is_error", result.Status != pb.Status_STATUS_OK)
		})
		if err != nil {
			return nil, err
		}
		last["content"] = patched
		messages[len(messages)-1], _ = marshal(last)
		return marshal(messages)
	}
	return patchEnd(answer, shown, func(message object, result *pb.CallResult) {
		if message["output"] != nil {
			message.set("output", result.Text)
		} else {
			message.set("content", result.Text)
		}
	})
}

// patchEnd changes the last items of a list, which stand for the calls.
func patchEnd(list json.RawMessage, shown []*pb.CallResult, patch func(object, *pb.CallResult)) (json.RawMessage, error) {
	var items []json.RawMessage
	if json.Unmarshal(list, &items) != nil || len(items) < len(shown) {
		return nil, errors.New("it has no item for each call")
	}
	tail := items[len(items)-len(shown):]
	for index, result := range shown {
		if result == nil {
			continue
		}
		var item object
		if json.Unmarshal(tail[index], &item) != nil || item == nil {
			return nil, errors.New("an item is no object")
		}
		patch(item, result)
		tail[index], _ = marshal(item)
	}
	return marshal(items)
}

func clipped(text string, limit int) string {
	const marker = "\n[the middle was lost with the dispatcher]\n"
	if strings.TrimSpace(text) == "" {
		return "(no output)"
	}
	chars, half := []rune(text), max(limit-len(marker), 0)/2
	if len(chars) <= limit {
		return text
	}
	return string(chars[:half]) + marker + string(chars[len(chars)-half:])
}
