// Answers a batch that no server will, as `Fallback` in dispatcher.proto describes.

import * as pb from "./generated/toolwave/v1/dispatcher.js";
import type { OpenBatch } from "./open-batch.js";
import { LOST_TEXT } from "./replies.js";
import { type Status, statusName } from "./results.js";

type Item = Record<string, unknown>;
type Answer = Item[] | { ok: boolean; steps: Item[] };
type Known = Pick<pb.Progress, "status" | "started" | "text">;

const { STATUS_OK, STATUS_FAILED, STATUS_UNKNOWN } = pb.Status;
const MARKER = "\n[the middle was lost with the dispatcher]\n";

export function lastResort(batch: OpenBatch, fallback: pb.Fallback): pb.RunBatchResponse {
  const known = new Map<number, Known>(batch.reports);
  for (const { index, step, reply } of batch.known.values()) {
    if (index === undefined || step !== undefined) continue;
    if (reply && !reply.stopped) {
      const status = reply.isError ? STATUS_FAILED : STATUS_OK;
      known.set(index, { status, started: true, text: reply.text });
    } else if (!known.has(index)) {
      known.set(index, { status: STATUS_UNKNOWN, started: true, text: LOST_TEXT });
    }
  }
  const response = pb.RunBatchResponse.create(fallback.response);
  const answer = JSON.parse(response.answerJson) as Answer;
  for (const [index, { status, started, text: whole }] of known) {
    const letters = Array.from(whole);
    const text = whole.trim() ? clipped(letters, fallback.maxChars) : "(no output)";
    patch(answer, index - fallback.calls, statusName(status), text, letters.length);
    const result = response.results[index];
    if (!result) continue;
    if (status === STATUS_UNKNOWN) {
      result.errorName = "HostLostError";
      result.errorCode = "HOST_LOST";
    } else if (status !== result.status) result.errorName = result.errorCode = "";
    Object.assign(result, { status, started, text, chars: letters.length });
  }
  const succeeded = [...known.values()].filter(({ status }) => status === STATUS_OK);
  response.ok = succeeded.length === fallback.calls;
  if (!Array.isArray(answer)) answer.ok = response.ok;
  return { ...response, answerJson: JSON.stringify(answer) };
}

function patch(answer: Answer, fromEnd: number, status: Status, text: string, chars: number): void {
  const ok = status === "ok";
  const change = (items: unknown, fields: Item) =>
    Object.assign((items as Item[]).at(fromEnd) ?? {}, fields);
  if (!Array.isArray(answer)) {
    change(answer.steps, { ok, skipped: status === "skipped", status, chars, summary: text });
  } else if (answer.at(-1)?.role === "user") {
    change(answer.at(-1)?.content, { content: text, is_error: !ok });
  } else {
    change(answer, answer.at(fromEnd)?.output === undefined ? { content: text } : { output: text });
  }
}

function clipped(letters: string[], limit: number): string {
  if (letters.length <= limit) return letters.join("");
  const half = (limit - MARKER.length) >> 1;
  return letters.slice(0, half).join("") + MARKER + letters.slice(-half).join("");
}
