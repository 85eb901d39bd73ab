// What the dispatcher reports. dispatcher.proto describes each field.

import type * as pb from "./generated/toolwave/v1/dispatcher.js";

const STATUSES = [
  "ok",
  "failed",
  "invalid",
  "skipped",
  "timed_out",
  "cancelled",
  "unknown",
] as const;

export type Status = (typeof STATUSES)[number];

export function statusName(status: pb.Status): Status {
  return STATUSES[status - 1] ?? "unknown";
}

export interface CallResult extends Omit<pb.CallResult, "status"> {
  status: Status;
}

export interface Progress extends Omit<pb.Progress, "status" | "batchKey" | "started"> {
  status: Status | "queued" | "running";
}

export interface BatchResult<Answer = unknown> {
  ok: boolean;
  /** The messages to append for a turn, or the `run_tools` result. */
  answer: Answer;
  calls: CallResult[];
  totalMs: number;
}

export interface StepResult {
  index: number;
  label: string | null;
  tool: string;
  ok: boolean;
  skipped: boolean;
  status: Status;
  ms: number;
  /** The output's length before clipping. */
  chars: number;
  summary: string;
  structured?: unknown;
  /** The data is in Base64. */
  images?: { mediaType: string; data: string }[];
}

export interface StepsResult {
  ok: boolean;
  totalMs: number;
  via: "execute" | "nested";
  steps: StepResult[];
}

export function batchResult<Answer>(response: pb.RunBatchResponse): BatchResult<Answer> {
  const calls = response.results.map((call) => ({ ...call, status: statusName(call.status) }));
  const answer = JSON.parse(response.answerJson) as Answer;
  return { ok: response.ok, answer, calls, totalMs: response.totalMs };
}

export function progress({ index, tool, title, atMs, text, ...report }: pb.Progress): Progress {
  const open = report.started ? "running" : "queued";
  const status = report.status ? statusName(report.status) : open;
  return { index, tool, title, status, atMs, text };
}
