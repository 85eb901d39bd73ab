// Runs one model turn on tools of your own, through the server at TOOLWAVE_ADDRESS.
// The reply is written out here, so it needs no model.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"

	"toolwave"
)

// The first call fails. The second is on another account, so it runs at once. The third builds on
// the first, so it is skipped. The fourth waits for the second, and sees it.
const reply = `{"role": "assistant", "content": [
	{"type": "tool_use", "id": "call_0", "name": "withdraw", "input": {"name": "rent", "amount": 500}},
	{"type": "tool_use", "id": "call_1", "name": "withdraw", "input": {"name": "food", "amount": 20}},
	{"type": "tool_use", "id": "call_2", "name": "withdraw", "input": {"name": "rent", "amount": 5}},
	{"type": "tool_use", "id": "call_3", "name": "balance", "input": {"name": "food"}}
]}`

// Calls on one account never overlap a write to it, so the balances need no lock.
var balances = map[string]*int{"rent": new(100), "food": new(100)}

type account struct {
	Name string `json:"name" jsonschema:"rent or food"`
}

type withdrawal struct {
	account
	Amount int `json:"amount"`
}

func balance(_ context.Context, a account) (int, error) {
	if balances[a.Name] == nil {
		return 0, fmt.Errorf("there is no account %q", a.Name)
	}
	return *balances[a.Name], nil
}

func withdraw(ctx context.Context, w withdrawal) (string, error) {
	left, err := balance(ctx, w.account)
	if err != nil {
		return "", err
	}
	if w.Amount > left {
		return "", fmt.Errorf("%s has only %d", w.Name, left)
	}
	*balances[w.Name] -= w.Amount
	return "done", nil
}

func run(ctx context.Context) error {
	each := []string{"account:{name}"}
	tools := []toolwave.Tool{
		toolwave.Typed(toolwave.Tool{Name: "balance", Description: "Look up a balance.", Reads: each}, balance),
		toolwave.Typed(toolwave.Tool{Name: "withdraw", Description: "Take money out.", Writes: each}, withdraw),
	}
	d, err := toolwave.Connect(ctx, os.Getenv("TOOLWAVE_ADDRESS"), &toolwave.Options{Tools: tools})
	if err != nil {
		return err
	}
	defer d.Close()
	result, err := d.Run(ctx, toolwave.Turn(reply), nil)
	if err != nil {
		return err
	}
	for _, call := range result.Calls {
		fmt.Printf("%s %-7s %s\n", call.ID, call.Status, call.Text)
	}
	return nil
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
}
