// Command go-turns times turns of no-op calls, as bench/turns.py does: go-turns ADDRESS CALLS REPEATS.
// It prints a JSON list of milliseconds, one for each turn.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"toolwave"
)

type function struct {
	Name      string `json:"name"`
	Arguments string `json:"arguments"`
}

type toolCall struct {
	ID       string   `json:"id"`
	Type     string   `json:"type"`
	Function function `json:"function"`
}

type message struct {
	Role      string     `json:"role"`
	Content   *string    `json:"content"`
	ToolCalls []toolCall `json:"tool_calls"`
}

type arguments struct {
	N int `json:"n"`
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: go-turns ADDRESS CALLS REPEATS")
	}
	calls, repeats := must(strconv.Atoi(os.Args[2])), must(strconv.Atoi(os.Args[3]))
	noop := toolwave.Typed(toolwave.Tool{Name: "noop", Description: "Do nothing.", ReadOnly: true},
		func(context.Context, arguments) (string, error) { return "ok", nil })
	ctx := context.Background()
	d := must(toolwave.Connect(ctx, os.Args[1], &toolwave.Options{Tools: []toolwave.Tool{noop}}))
	defer d.Close()

	reply := message{Role: "assistant"}
	for n := range calls {
		call := toolCall{fmt.Sprint("c", n), "function", function{"noop", fmt.Sprintf(`{"n": %d}`, n)}}
		reply.ToolCalls = append(reply.ToolCalls, call)
	}
	times := []float64{}
	for range repeats {
		start := time.Now()
		messages := must(d.RunTurn(ctx, reply, nil))
		times = append(times, time.Since(start).Seconds()*1000)
		if len(messages) != calls+1 {
			log.Fatalf("%d calls got %d messages", calls, len(messages))
		}
		for _, raw := range messages[1:] {
			var result struct{ Content string }
			if json.Unmarshal(raw, &result) != nil || result.Content != "ok" {
				log.Fatalf("a call got %s", raw)
			}
		}
	}
	fmt.Printf("%s\n", must(json.Marshal(times)))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
