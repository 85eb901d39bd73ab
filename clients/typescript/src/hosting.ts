// Runs the caller's tools and approvals when the dispatcher asks.

import { AsyncLocalStorage } from "node:async_hooks";
import { messageOf } from "./errors.js";
import type * as pb from "./generated/toolwave/v1/dispatcher.js";
import type { Log } from "./local-server.js";
import type { OpenBatch } from "./open-batch.js";
import { failure, LOST_TEXT, type Reply, returned, thrown } from "./replies.js";
import type { Stream } from "./stream.js";
import type { CallContext, Tool } from "./tools.js";
import { within } from "./waiting.js";

const STOP_GRACE_MS = 2000;

/** The call whose tool is running. A batch that the tool starts is nested in it. */
export const currentCall = new AsyncLocalStorage<Call>();

/** A call or an approval that this process owes an answer for. */
export class Call implements CallContext {
  running = true;
  interrupted = false;
  ended: Promise<void> | undefined;
  /** Unset once it has ended: the result was too large to keep. */
  reply: Reply | undefined;
  #controller: AbortController | undefined;

  /** `stream` is unset while the batch is between two streams. */
  constructor(
    readonly batch: OpenBatch,
    public stream: Stream | undefined,
    public key: number,
    readonly id: string,
    readonly index?: number,
    readonly step?: number,
  ) {
    stream?.calls.set(key, this);
  }

  get context(): unknown {
    return this.batch.options.context;
  }

  get session(): string {
    return this.batch.start.batch.session;
  }

  /** Made on demand, since a signal costs more than all the rest of a call. */
  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    if (this.interrupted) this.#controller.abort();
    return this.#controller.signal;
  }

  interrupt(): void {
    if (!this.running) return;
    this.interrupted = true;
    this.#controller?.abort();
  }

  finish(): void {
    this.running = false;
    this.stream?.calls.delete(this.key);
  }
}

export class Host {
  readonly #tools: Map<string, Tool>;
  readonly declarations: pb.Tool[];

  constructor(
    tools: readonly Tool[],
    readonly log: Log,
  ) {
    this.declarations = tools.map((tool) => tool.declaration);
    this.#tools = new Map(tools.map((tool) => [tool.declaration.name, tool]));
  }

  invoke(stream: Stream, batch: OpenBatch, invocation: pb.Invocation, interrupted: boolean): void {
    const { callKey, id, index, step } = invocation;
    const place = step === undefined ? index : `${index ?? ""}.${step}`;
    const earlier = batch.known.get(place);
    if (earlier?.running) {
      earlier.stream = stream;
      earlier.key = callKey;
      stream.calls.set(callKey, earlier);
    } else if (earlier) {
      stream.sendResult(callKey, earlier.reply ?? failure(LOST_TEXT));
    } else {
      const call = new Call(batch, stream, callKey, id, index, step);
      call.interrupted = interrupted;
      if (index !== undefined) batch.known.set(place, call);
      call.ended = batch.scope.runInAsyncScope(() =>
        currentCall.run(call, () => this.#run(call, invocation)),
      );
    }
  }

  ask(stream: Stream, batch: OpenBatch, question: pb.Invocation): void {
    const call = new Call(batch, stream, question.callKey, question.id);
    call.ended = batch.scope.runInAsyncScope(() => this.#approve(call, question));
  }

  async #run(call: Call, { tool, argumentsJson }: pb.Invocation): Promise<void> {
    let reply;
    try {
      if (call.interrupted) call.signal.throwIfAborted();
      reply = returned(await this.#tools.get(tool)?.run(JSON.parse(argumentsJson), call));
    } catch (error) {
      const aborted = call.interrupted && error instanceof Error && error.name === "AbortError";
      reply = aborted ? failure("") : thrown(error);
    }
    reply.stopped = call.interrupted && reply.isError;
    call.finish();
    call.stream?.sendResult(call.key, reply);
    if (reply.bytes <= call.batch.roomBytes) {
      call.batch.roomBytes -= reply.bytes;
      call.reply = reply;
    }
  }

  async #approve(call: Call, { id, tool, readOnly, argumentsJson }: pb.Invocation): Promise<void> {
    let answer;
    try {
      const args = JSON.parse(argumentsJson) as Record<string, unknown>;
      const question = { id, tool, readOnly, arguments: args, signal: call.signal };
      answer = await call.batch.options.approve?.(question);
    } catch (error) {
      answer = "asking for approval failed";
      if (!call.interrupted) {
        this.log(`toolwave: approve threw, so the call is denied: ${messageOf(error)}`);
      }
    }
    call.finish();
    if (call.interrupted) return;
    const reason = typeof answer === "string" ? answer.slice(0, 10_000) : "";
    const approval = { callKey: call.key, approved: answer === true, reason };
    call.stream?.outbox.message(Buffer.byteLength(reason)).approvals.push(approval);
  }
}

/** Interrupt them, and wait a while for them to end. */
export async function stopCalls(calls: Call[]): Promise<void> {
  for (const call of calls) call.interrupt();
  await within(STOP_GRACE_MS, Promise.all(calls.flatMap((call) => call.ended ?? [])));
}
