package toolwave

import "fmt"

// Reason says why a request was refused. Branch on it with [errors.Is], never on the message.
type Reason string

// The reasons are those of dispatcher.proto and budget.proto, and two of the client's own.
const (
	ErrInvalidJSON      Reason = "INVALID_JSON"
	ErrUnknownFormat    Reason = "UNKNOWN_FORMAT"
	ErrEmptyBatch       Reason = "EMPTY_BATCH"
	ErrTooLarge         Reason = "TOO_LARGE"
	ErrTooDeep          Reason = "TOO_DEEP"
	ErrInvalidRequest   Reason = "INVALID_REQUEST"
	ErrInvalidTool      Reason = "INVALID_TOOL"
	ErrOutputNotFound   Reason = "OUTPUT_NOT_FOUND"
	ErrSessionNotFound  Reason = "SESSION_NOT_FOUND"
	ErrRequestIDReused  Reason = "REQUEST_ID_REUSED"
	ErrResultExpired    Reason = "RESULT_EXPIRED"
	ErrOverloaded       Reason = "OVERLOADED"
	ErrStoreUnavailable Reason = "STORE_UNAVAILABLE"
	ErrUnauthenticated  Reason = "UNAUTHENTICATED"
	ErrUnavailable      Reason = "UNAVAILABLE"
	ErrInternal         Reason = "INTERNAL"

	ErrInvalidSetting Reason = "INVALID_SETTING"
	ErrServerTooOld   Reason = "SERVER_TOO_OLD"
)

func (r Reason) Error() string { return string(r) }

// Error is a refused request. A tool that fails is no such error: it has a result.
type Error struct {
	Reason Reason
	// Message gives the cause and the next step.
	Message string
}

func (e *Error) Error() string { return "toolwave: " + e.Message }

func (e *Error) Unwrap() error { return e.Reason }

func refuse(reason Reason, format string, values ...any) *Error {
	return &Error{reason, fmt.Sprintf(format, values...)}
}
