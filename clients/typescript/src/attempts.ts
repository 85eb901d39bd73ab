import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { type Reason, ToolwaveError } from "./errors.js";
import { lastResort } from "./fallback.js";
import * as pb from "./generated/toolwave/v1/dispatcher.js";
import { type Call, currentCall, stopCalls } from "./hosting.js";
import { ModelStream } from "./model-stream.js";
import { OpenBatch } from "./open-batch.js";
import type { RunOptions } from "./requests.js";
import { type Outcome, type Stream, StreamLost, unavailable } from "./stream.js";
import type { Streams } from "./streams.js";

/** A batch that kills each server that gets it must not go on doing so. */
const MAX_LOSSES = 10;
const FIRST_DELAY_MS = 20;
const LONGEST_DELAY_MS = 1000;
const PASSING: Reason[] = ["UNAVAILABLE", "OVERLOADED", "STORE_UNAVAILABLE"];

/** Sees one batch through to its answer, over as many streams as that takes. */
export class Attempts {
  readonly #streams: Streams;
  readonly #reconnectMs: number;
  readonly #batch: OpenBatch;
  readonly #parent: Call | undefined;
  #model: ModelStream | undefined;
  #cancelled = false;
  #losses = 0;
  #store = "";

  constructor(
    streams: Streams,
    request: pb.Batch,
    options: RunOptions,
    { folder, reconnectMs }: { folder: string; reconnectMs: number },
  ) {
    this.#streams = streams;
    this.#reconnectMs = reconnectMs;
    const caller = currentCall.getStore();
    const parent = (this.#parent = caller?.batch.host === streams.host ? caller : undefined);
    if (parent?.running) {
      const { context = parent.context, approve = parent.batch.options.approve } = options;
      options = { ...options, context, approve };
      request.session ||= parent.session;
    }
    const start = {
      batchKey: 0,
      batch: request,
      folder,
      needsApproval: Boolean(options.approve),
      watch: Boolean(options.onProgress),
      privateId: !request.requestId,
      resume: undefined,
      fallback: true,
    };
    request.requestId ||= randomUUID();
    this.#batch = new OpenBatch(streams.host, start, options);
  }

  /** `source` is the model's stream, if the batch is a streamed turn. */
  async answer(source: AsyncIterable<unknown> | undefined): Promise<pb.RunBatchResponse> {
    const { signal } = this.#batch.options;
    if (source) void this.#forward(source);
    if (signal?.aborted) this.#cancel();
    signal?.addEventListener("abort", this.#cancel);
    try {
      const outcome = await this.#untilAnswered();
      if (this.#model?.fault) throw this.#model.fault.error;
      if (outcome instanceof ToolwaveError) throw outcome;
      return outcome;
    } finally {
      signal?.removeEventListener("abort", this.#cancel);
      this.#model?.stop();
    }
  }

  async #untilAnswered(): Promise<Outcome> {
    const batch = this.#batch;
    let outcome, deadline;
    for (let delayMs = FIRST_DELAY_MS; ; delayMs = Math.min(2 * delayMs, LONGEST_DELAY_MS)) {
      outcome = await this.#attempt();
      if (!(outcome instanceof ToolwaveError)) break;
      if (outcome instanceof StreamLost) {
        this.#losses++;
        deadline = undefined;
        await this.#model?.over;
      } else if (this.#doWithoutId(outcome)) continue;
      deadline ??= performance.now() + this.#reconnectMs;
      if (!this.#mayRetry(outcome) || performance.now() >= deadline) break;
      await sleep((delayMs * (1 + Math.random())) / 2);
    }
    if (!this.#losses) return outcome;
    await stopCalls([...batch.known.values()].filter((call) => call.running && !call.stream));
    if (!(outcome instanceof ToolwaveError)) return outcome;
    if (!batch.fallback) {
      const problem = `the dispatcher was lost, and its own tools may have run: ${outcome.message}`;
      return new ToolwaveError(outcome.reason, problem);
    }
    const warning = "a batch lost its dispatcher, and is answered from what is known";
    batch.host.log(`toolwave: ${warning}: ${outcome.message}`);
    return lastResort(batch, batch.fallback);
  }

  async #attempt(): Promise<Outcome> {
    const batch = this.#batch;
    const { start } = batch;
    const parent = this.#parent;
    let stream;
    try {
      stream = await (parent ? this.#streamOf(parent) : this.#streams.live());
    } catch (error) {
      if (error instanceof ToolwaveError) return error;
      throw error;
    }
    if (stream.failure) return unavailable(stream.failure.message);
    start.parentCallKey = parent?.running && parent.stream === stream ? parent.key : undefined;
    if (this.#model) start.batch.stream = this.#model.soFar;
    if (this.#losses) start.resume = this.#resume();
    else this.#store = stream.store;
    const outcome = stream.send(batch);
    // In the same message as the start, so that nothing runs.
    if (this.#cancelled || this.#streams.closed) stream.cancel(batch);
    return outcome;
  }

  /** A nested batch must be on its parent's stream, or it could wait for its parent. */
  async #streamOf(parent: Call): Promise<Stream> {
    while (parent.running && !parent.interrupted) {
      if (parent.stream) return parent.stream;
      await sleep(FIRST_DELAY_MS);
    }
    this.#cancelled ||= parent.interrupted;
    return this.#streams.live();
  }

  #resume(): pb.Resume {
    const { known, fallback } = this.#batch;
    const calls = [...known.values()].map(({ index, step, running, reply }) => {
      return { index, step, running, result: reply };
    });
    return pb.Resume.create({ calls, store: this.#store, accepted: Boolean(fallback) });
  }

  #mayRetry({ reason }: ToolwaveError): boolean {
    if (this.#cancelled || this.#streams.closed) return false;
    if (!this.#losses) return reason === "UNAVAILABLE";
    const named = Boolean(this.#batch.start.batch.requestId);
    return named && PASSING.includes(reason) && this.#losses < MAX_LOSSES;
  }

  /** An id of the client's own is no reason to stop work while the store is down. */
  #doWithoutId({ reason }: ToolwaveError): boolean {
    const { start } = this.#batch;
    if (this.#losses || reason !== "STORE_UNAVAILABLE" || !start.privateId) return false;
    start.privateId = false;
    start.batch.requestId = "";
    return true;
  }

  readonly #cancel = (): void => {
    this.#cancelled = true;
    this.#model?.stop();
    this.#batch.stream?.cancel(this.#batch);
  };

  async #forward(source: AsyncIterable<unknown>): Promise<void> {
    const batch = this.#batch;
    const model = (this.#model = new ModelStream());
    await model.read(source, batch.options.onChunk, (chunks, bytes) => {
      batch.stream?.outbox.message(bytes).chunks.push({ batchKey: batch.start.batchKey, chunks });
    });
    if (model.fault) this.#cancel();
  }
}
