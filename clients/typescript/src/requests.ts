// Puts the caller's turn or steps, and its options, into a Batch message.

import { messageOf, ToolwaveError } from "./errors.js";
import * as pb from "./generated/toolwave/v1/dispatcher.js";
import { checkSize } from "./limits.js";
import type { Progress } from "./results.js";
import { currentTraceparent } from "./trace.js";

export interface Step {
  tool: string;
  arguments?: Record<string, unknown>;
  label?: string;
  /** Earlier steps, by label or 0-based index, that must succeed first. */
  after?: number | string | readonly (number | string)[];
}

export interface Task {
  description?: string;
  prompt: string;
}

/** A list of steps, or all the arguments of `run_tools`, or their JSON. */
export type Steps = readonly Step[] | { steps: unknown; [option: string]: unknown } | string;
export type Tasks = readonly Task[] | { tasks: unknown; maxParallel?: number } | string;
/** A model's reply or its JSON, or the stream of its events or bytes. */
export type Turn = object | string;
export type Input = { turn: Turn } | { steps: Steps } | { tasks: Tasks };

/** Each overrides the server's settings and the model's own options. */
export interface BatchOptions {
  order?: "inferred" | "declared";
  onFailure?: "protect" | "stop" | "cancel" | "continue";
  maxParallel?: number;
  callTimeoutMs?: number;
  totalTimeoutMs?: number;
  exitCodeIsError?: boolean;
  perCallChars?: number;
  maxOutputChars?: number;
}

/** A call that waits for approval. */
export interface ToolCall {
  id: string;
  tool: string;
  arguments: Record<string, unknown>;
  readOnly: boolean;
  /** Aborted once the answer no longer matters. */
  signal: AbortSignal;
}

/** `true` runs the call. Anything else denies it, and a string tells the model why. */
export type Approve = (call: ToolCall) => boolean | string | Promise<boolean | string>;

export interface RunOptions<Context = unknown> extends BatchOptions {
  /** Reaches the tools, and never leaves this process. */
  context?: Context;
  approve?: Approve;
  session?: string;
  /** The batch runs at most once under this id, also if another process sends it again. */
  requestId?: string;
  /** The trace to join, if not the current OpenTelemetry span's. */
  traceparent?: string;
  /** Cancels the batch. The run still returns a result for every call. */
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
  /** Gets each item of a streamed reply as it arrives. */
  onChunk?: (item: never) => unknown;
}

const ORDERS = { inferred: pb.Order.ORDER_INFERRED, declared: pb.Order.ORDER_DECLARED };
const POLICIES = {
  protect: pb.OnFailure.ON_FAILURE_PROTECT,
  stop: pb.OnFailure.ON_FAILURE_STOP,
  cancel: pb.OnFailure.ON_FAILURE_CANCEL,
  continue: pb.OnFailure.ON_FAILURE_CONTINUE,
};

export function streamOf(input: Input): AsyncIterable<unknown> | undefined {
  const turn: unknown = "turn" in input ? input.turn : undefined;
  const streamed = typeof turn === "object" && turn !== null && Symbol.asyncIterator in turn;
  return streamed ? (turn as AsyncIterable<unknown>) : undefined;
}

export function batchRequest(input: Input, options: RunOptions): pb.Batch {
  const count = (name: keyof BatchOptions) => wholeNumber(name, options[name]);
  const batch = pb.Batch.create({
    session: options.session,
    requestId: options.requestId,
    traceparent: options.traceparent ?? currentTraceparent(),
    options: {
      order: oneOf("order", ORDERS, options.order),
      onFailure: oneOf("onFailure", POLICIES, options.onFailure),
      maxParallel: count("maxParallel"),
      callTimeoutMs: count("callTimeoutMs"),
      totalTimeoutMs: count("totalTimeoutMs"),
      exitCodeIsError: options.exitCodeIsError,
      perCallChars: count("perCallChars"),
      maxOutputChars: count("maxOutputChars"),
    },
  });
  const named = (name: string, value: unknown) =>
    Array.isArray(value) ? { [name]: value } : value;
  if ("steps" in input) batch.runToolsJson = asJson(named("steps", input.steps));
  else if ("tasks" in input) batch.runParallelJson = asJson(named("tasks", input.tasks));
  else if (streamOf(input)) batch.stream = pb.Chunks.create({ more: true });
  else batch.turnJson = asJson(input.turn);
  return batch;
}

export function inputBytes({ turnJson, runToolsJson, runParallelJson, stream }: pb.Batch): number {
  const texts = stream?.eventsJson ?? [turnJson ?? runToolsJson ?? runParallelJson ?? ""];
  return texts.reduce((sum, text) => sum + Buffer.byteLength(text), stream?.sse.length ?? 0);
}

/** Text is taken to be JSON already. */
export function asJson(value: unknown): string {
  let text;
  try {
    if (value instanceof Promise) throw new Error("it is a promise that was not awaited");
    text = typeof value === "string" ? value : JSON.stringify(value ?? null);
  } catch (error) {
    const problem = `the batch cannot be sent as JSON: ${messageOf(error)}`;
    throw new ToolwaveError("INVALID_JSON", `${problem}; pass plain values or an SDK's reply`);
  }
  checkSize("the batch", Buffer.byteLength(text), "split it");
  return text;
}

export function wholeNumber(name: string, value: unknown, least = 1): number | undefined {
  if (value === undefined) return undefined;
  if (typeof value === "number" && value >= least && value === value >>> 0) return value;
  throw badOption(name, value, `a whole number from ${least} to 4,294,967,295`);
}

function oneOf<T>(name: string, choices: Record<string, T>, value?: string): T | undefined {
  if (value === undefined) return undefined;
  if (Object.hasOwn(choices, value)) return choices[value];
  throw badOption(name, value, Object.keys(choices).join(" or "));
}

function badOption(name: string, value: unknown, expected: string): ToolwaveError {
  const problem = `${name} cannot be ${String(value)}; it must be ${expected}`;
  return new ToolwaveError("INVALID_REQUEST", problem);
}
