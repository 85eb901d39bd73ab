import type { ClientDuplexStream, ServiceError } from "@grpc/grpc-js";
import type { Channel } from "./channel.js";
import { messageOf, type Reason, ToolwaveError } from "./errors.js";
import * as pb from "./generated/toolwave/v1/dispatcher.js";
import { type Call, type Host, stopCalls } from "./hosting.js";
import type { OpenBatch } from "./open-batch.js";
import { Outbox } from "./outbox.js";
import type { Reply } from "./replies.js";
import { inputBytes } from "./requests.js";
import { progress } from "./results.js";

const CANCEL_PATIENCE_MS = 10_000;

/** The batch was sent, so some of its calls may have run. */
export class StreamLost extends ToolwaveError {}

export type Outcome = pb.RunBatchResponse | ToolwaveError;

/** The client's end of one Connect stream. */
export class Stream {
  readonly outbox: Outbox;
  readonly calls = new Map<number, Call>();
  readonly registered = Promise.withResolvers<pb.ListToolsResponse | ToolwaveError>();
  readonly closed: PromiseWithResolvers<void> = Promise.withResolvers();
  store = "";
  /** Why the stream ended. */
  failure: ToolwaveError | undefined;
  /** It takes no new batch, except one that is nested in a call of its own. */
  retired = false;
  readonly #rpc: ClientDuplexStream<pb.ConnectRequest, pb.ConnectResponse>;
  readonly #batches = new Map<number, { batch: OpenBatch; settle: (outcome: Outcome) => void }>();
  #lastKey = 0;

  constructor(
    readonly channel: Channel,
    readonly host: Host,
    readonly onListing: (listing: pb.ListToolsResponse) => void,
  ) {
    this.#rpc = channel.stream(pb.DispatcherDefinition.methods.connect);
    this.#rpc.on("data", (message: pb.ConnectResponse) => this.#receive(message));
    this.#rpc.on("error", (status: ServiceError) => this.#end(channel.explain(status)));
    this.#rpc.on("end", () => this.#end(unavailable("the dispatcher ended the stream")));
    this.outbox = new Outbox((message) => this.failure ?? this.#rpc.write(message));
    this.outbox.message().register = { tools: host.declarations };
  }

  send(batch: OpenBatch): Promise<Outcome> {
    const { start } = batch;
    start.batchKey = ++this.#lastKey;
    this.outbox.message(inputBytes(start.batch)).starts.push(start);
    batch.stream = this;
    return new Promise((settle) => this.#batches.set(start.batchKey, { batch, settle }));
  }

  sendResult(callKey: number, reply: Reply): void {
    reply.callKey = callKey;
    this.outbox.message(reply.bytes).results.push(reply);
  }

  cancel({ start: { batchKey } }: OpenBatch): void {
    this.outbox.message().cancels.push(batchKey);
    const giveUp = () => {
      if (this.#batches.has(batchKey)) this.#end(unavailable("the dispatcher ignored a cancel"));
    };
    setTimeout(giveUp, CANCEL_PATIENCE_MS).unref();
  }

  /** Cancel the open batches, which still get their answers, and end the stream. */
  close(): Promise<void> {
    this.retired = true;
    for (const { batch } of this.#batches.values()) this.cancel(batch);
    this.#endIfDone();
    return this.closed.promise;
  }

  #receive(message: pb.ConnectResponse): void {
    if (this.failure) return;
    if (message.registered) {
      this.store = message.registered.store;
      this.registered.resolve(message.registered);
      this.#guarded("onToolsChanged", this.onListing, message.registered);
    }
    const each = <Item extends { batchKey: number }>(
      items: Item[],
      handle: (batch: OpenBatch, item: Item) => void,
    ) => {
      for (const item of items) {
        const open = this.#batches.get(item.batchKey);
        if (open) handle(open.batch, item);
      }
    };
    each(message.approvalRequests, (batch, question) => this.host.ask(this, batch, question));
    // A tool starts as soon as it is called, so one that this very message stops is left unrun.
    const interrupts = new Set(message.interrupts);
    each(message.invocations, (batch, invocation) => {
      this.host.invoke(this, batch, invocation, interrupts.has(invocation.callKey));
    });
    for (const key of interrupts) this.calls.get(key)?.interrupt();
    each(message.progress, (batch, report) => {
      if (report.status) batch.reports.set(report.index, report);
      const { onProgress } = batch.options;
      if (onProgress) this.#guarded("onProgress", onProgress, progress(report));
    });
    each(message.fallbacks, (batch, fallback) => (batch.fallback = fallback));
    for (const { batchKey, response, refusal } of message.ends) {
      const { reason = "INTERNAL", message = "the batch ended with no answer" } = refusal ?? {};
      this.#settle(batchKey, response ?? new ToolwaveError(reason as Reason, message));
    }
    this.retired ||= message.goAway;
    this.#endIfDone();
  }

  #guarded<T>(name: string, callback: (value: T) => void, value: T): void {
    try {
      callback(value);
    } catch (error) {
      this.host.log(`toolwave: ${name} threw: ${messageOf(error)}`);
    }
  }

  #settle(batchKey: number, outcome: Outcome): void {
    const open = this.#batches.get(batchKey);
    if (!open) return;
    this.#batches.delete(batchKey);
    open.batch.stream = undefined;
    open.settle(outcome);
  }

  #endIfDone(): void {
    if (this.retired && !this.#batches.size) this.#end(unavailable("the stream was closed"));
  }

  #end(why: ToolwaveError): void {
    if (this.failure) return;
    this.failure = why;
    this.retired = true;
    this.registered.resolve(why);
    const calls = [...this.calls.values()];
    // A call with a place in an open batch goes on, for the next attempt to pick up.
    const over = calls.filter((call) => call.index === undefined || call.batch.stream !== this);
    for (const call of calls) call.stream = undefined;
    this.calls.clear();
    for (const key of this.#batches.keys())
      this.#settle(key, new StreamLost(why.reason, why.message));
    this.#rpc.cancel();
    this.channel.close();
    void stopCalls(over).then(this.closed.resolve);
  }
}

export function unavailable(problem: string): ToolwaveError {
  return new ToolwaveError("UNAVAILABLE", problem);
}
