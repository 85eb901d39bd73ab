package toolwave

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
	"google.golang.org/protobuf/proto"

	pb "toolwave/toolwavepb"
)

// Tool is a function in this process, and what it touches. Calls that do not conflict run at the
// same time. A tool that declares no effect runs alone.
type Tool struct {
	Name        string
	Description string
	// Reads and Writes are resources, as templates over the arguments: "file:{path}", "db", "*".
	Reads, Writes []string
	// ReadOnly says that it changes nothing. With no Reads, it may read anything.
	ReadOnly bool
	// Exclusive makes it run alone, across its session's batches. If nil, the server decides by name.
	Exclusive *bool
	// MaxConcurrent caps its calls at once, across batches.
	MaxConcurrent int
	Timeout       time.Duration
	// Schema is the JSON Schema of the arguments. If empty, any object passes.
	Schema json.RawMessage
	// Run gets arguments that have passed the schema. It returns text as a string, an [Output], or
	// any other value as a structured result. An error or a panic fails the call.
	//
	// Its context has the values of the run's, and ends when the call is interrupted. A batch that
	// is run with that context is nested in the call.
	Run func(ctx context.Context, arguments json.RawMessage) (any, error)

	fault error
}

// Typed gives a tool its function and, unless it has one, the schema of the struct In. Fields
// without `omitempty` or `omitzero` are required, and a `jsonschema` tag is a field's description.
func Typed[In, Out any](tool Tool, run func(context.Context, In) (Out, error)) Tool {
	if len(tool.Schema) == 0 {
		tool.Schema, tool.fault = schemaOf[In]()
	}
	tool.Run = func(ctx context.Context, arguments json.RawMessage) (any, error) {
		var in In
		if err := json.Unmarshal(arguments, &in); err != nil {
			return nil, fmt.Errorf("the arguments do not fit the tool: %w", err)
		}
		return run(ctx, in)
	}
	return tool
}

func schemaOf[In any]() (json.RawMessage, error) {
	schema, err := jsonschema.For[In](nil)
	if err != nil {
		return nil, fmt.Errorf("%w; give it a Schema", err)
	}
	if schema.Type != "object" {
		return nil, fmt.Errorf("it takes a %T; make that a struct", *new(In))
	}
	return json.Marshal(schema)
}

func (t *Tool) declaration() (*pb.Tool, error) {
	switch {
	case t.fault != nil:
		return nil, t.fault
	case t.Run == nil:
		return nil, errors.New("it has no function; set Run, or use Typed")
	case t.ReadOnly && len(t.Writes) > 0:
		return nil, errors.New("it is ReadOnly and has Writes; drop one of them")
	case t.MaxConcurrent < 0 || t.Timeout < 0:
		return nil, errors.New("it has a negative limit; leave that zero for the default")
	}
	declared := &pb.Tool{
		Name:          t.Name,
		Description:   t.Description,
		SchemaJson:    string(t.Schema),
		Reads:         t.Reads,
		Writes:        t.Writes,
		Exclusive:     t.Exclusive,
		MaxConcurrent: clamped(t.MaxConcurrent),
		TimeoutMs:     milliseconds(t.Timeout),
	}
	if t.ReadOnly && len(t.Reads) == 0 {
		declared.Reads = []string{"*"}
	}
	_, err := proto.Marshal(declared)
	return proto.CloneOf(declared), err
}

// Output is what a tool returns when text alone will not do.
type Output struct {
	Text   string
	Images []Image
	// ExitCode is a process's exit status. Any but zero is a failure, unless the batch says otherwise.
	ExitCode int
}

// Image is a PNG, JPEG, GIF or WebP image.
type Image struct {
	MediaType string `json:"mediaType"`
	Data      []byte `json:"data"`
}

func returned(value any) *pb.ToolResult {
	result := &pb.ToolResult{}
	switch value := value.(type) {
	case nil:
	case string:
		result.Text = value
	case []byte:
		result.Text = string(value)
	case *Output:
		if value != nil {
			return returned(*value)
		}
	case Image:
		return returned(Output{Images: []Image{value}})
	case Output:
		result.Text = value.Text
		for _, image := range value.Images {
			result.Images = append(result.Images, &pb.Image{MediaType: valid(image.MediaType), Data: image.Data})
		}
		if value.Text == "" && len(value.Images) > 0 {
			result.Text = "(see the image)"
		}
		if value.ExitCode != 0 {
			result.IsError, result.ExitCode = true, new(int32(value.ExitCode))
		}
	default:
		data, err := marshal(value)
		result.Text, result.Structured = string(data), err == nil
		if err != nil { // The tool has done its work, so this must not make it a failure.
			result.Text = fmt.Sprintf("The tool ran, but its result is no JSON: %v", err)
		}
	}
	return sendable(result)
}

func failed(problem any) *pb.ToolResult {
	return sendable(&pb.ToolResult{Text: fmt.Sprint("Error: ", problem), IsError: true})
}

// Either fault would otherwise end the stream, and every batch on it.
func sendable(result *pb.ToolResult) *pb.ToolResult {
	result.Text = valid(result.Text)
	if proto.Size(result) > maxPayloadBytes {
		return failed("the tool ran, but its result is larger than the limit of 64 MiB; ask it for less")
	}
	return result
}

func valid(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
