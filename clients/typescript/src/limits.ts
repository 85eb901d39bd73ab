import { ToolwaveError } from "./errors.js";

/** `ListToolsResponse.revision`. */
export const REVISION = 1;

export const MAX_RESPONSE_BYTES = 256 * 2 ** 20;

/** The most that one item may hold, leaving room for the 64 MiB message around it. */
export const MAX_PAYLOAD_BYTES = 64 * 2 ** 20 - 2 ** 16;

export function checkSize(what: string, bytes: number, advice: string): void {
  if (bytes > MAX_PAYLOAD_BYTES) {
    const problem = `${what} is larger than the limit of 64 MiB for a message; ${advice}`;
    throw new ToolwaveError("TOO_LARGE", problem);
  }
}
