// Turns what a tool returned or threw into its result.

import { inspect } from "node:util";
import type * as pb from "./generated/toolwave/v1/dispatcher.js";
import { checkSize } from "./limits.js";

/** What a model is told of a call whose outcome nobody knows. */
export const LOST_TEXT =
  "Error: The dispatcher was lost; this call may have had effects, so check first.";

const MAX_ERROR_CHARS = 100_000;

/** Throw it in a tool to fail with exactly this message. Other errors add their name. */
export class ToolError extends Error {
  override name = "ToolError";
}

/** Return it from a tool to give images, an exit status or a failure's whole output. */
export class ToolOutput {
  constructor(
    readonly text: string,
    readonly more: { images?: pb.Image[]; isError?: boolean; exitCode?: number } = {},
  ) {}
}

export interface Reply extends pb.ToolResult {
  bytes: number;
}

export function returned(value: unknown): Reply {
  if (typeof value === "string") return reply(value);
  if (value === undefined || value === null) return reply("");
  if (value instanceof Uint8Array) return reply(new TextDecoder().decode(value));
  if (value instanceof ToolOutput) {
    const { images = [], exitCode, isError = Boolean(exitCode) } = value.more;
    const text = value.text || (images.length ? "(see the image)" : "");
    const status = exitCode === undefined ? undefined : exitCode | 0;
    return { ...reply(text, images), isError, exitCode: status };
  }
  const json = asJson(value);
  return json === undefined ? reply(inspect(value)) : { ...reply(json), structured: true };
}

export function thrown(error: unknown): Reply {
  let text = typeof error === "string" ? error : inspect(error);
  if (error instanceof Error) text = error instanceof ToolError ? error.message : String(error);
  return failure(`Error: ${text.replace(/^Error: /, "").slice(0, MAX_ERROR_CHARS)}`);
}

export function failure(text: string): Reply {
  return { ...reply(text), isError: true };
}

/** The tool has done its work, so a value with no JSON must not make it a failure. */
function asJson(value: unknown): string | undefined {
  try {
    return JSON.stringify(value);
  } catch {
    return undefined;
  }
}

function reply(text: string, images: pb.Image[] = []): Reply {
  const bytes = images.reduce((sum, image) => sum + image.data.length, Buffer.byteLength(text));
  checkSize("the tool ran, but its result", bytes, "ask it for less");
  return { callKey: 0, text, images, isError: false, structured: false, stopped: false, bytes };
}
