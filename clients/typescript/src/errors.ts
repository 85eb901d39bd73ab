/** Why a request was refused. Branch on this, never on the message. */
export type Reason =
  | "INVALID_JSON"
  | "UNKNOWN_FORMAT"
  | "EMPTY_BATCH"
  | "TOO_LARGE"
  | "TOO_DEEP"
  | "INVALID_REQUEST"
  | "INVALID_TOOL"
  | "INVALID_SETTING"
  | "OUTPUT_NOT_FOUND"
  | "SESSION_NOT_FOUND"
  | "REQUEST_ID_REUSED"
  | "RESULT_EXPIRED"
  | "OVERLOADED"
  | "SERVER_TOO_OLD"
  | "STORE_UNAVAILABLE"
  | "UNAUTHENTICATED"
  | "UNAVAILABLE"
  | "INTERNAL";

/** A request was refused. A tool that fails is no such error: it has a result. */
export class ToolwaveError extends Error {
  override name = "ToolwaveError";

  constructor(
    readonly reason: Reason,
    message: string,
  ) {
    super(message);
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
