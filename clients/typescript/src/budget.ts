import { Channel, type Method } from "./channel.js";
import { messageOf, type Reason, ToolwaveError } from "./errors.js";
import { type FetchOptions, type Post, tapped } from "./fetch-tap.js";
import * as pb from "./generated/toolwave/v1/budget.js";
import { trip } from "./standing.js";
import { type ConnectOptions, Target } from "./target.js";

const { methods } = pb.BudgetDefinition;
const DEADLINE_MS = 5000;
const DOWN: Reason[] = ["UNAVAILABLE", "STORE_UNAVAILABLE", "UNAUTHENTICATED", "INVALID_SETTING"];
/** How long a service that is down is left alone, so that no step keeps waiting for it. */
const REST_MS = 5000;

type Request = pb.DeepPartial<pb.ModelRequest>;

/** Measures a backend, and warns or compacts before a conversation gets slow. */
export class Budget implements AsyncDisposable {
  readonly #target: Target;
  /** The records on their way, and their sessions. */
  readonly #records = new Map<Promise<unknown>, string>();
  #channel: Channel | undefined;
  #restsUntil = 0;
  #warned = false;
  #closed = false;

  /** With no `address`, it starts a server. One at an address need not be up yet. */
  static async connect(options: ConnectOptions = {}): Promise<Budget> {
    const budget = new Budget(new Target(options));
    await budget.#open();
    return budget;
  }

  private constructor(target: Target) {
    this.#target = target;
  }

  /**
   * A `fetch` for an SDK's client, which checks, compacts and records each model call. No fault in
   * that fails a call.
   */
  fetch(options: FetchOptions = {}): typeof fetch {
    return tapped(options, {
      before: (request, post) => this.#before(request, post),
      after: (record) => this.recordLater(record),
    });
  }

  /** Sizes up a request that is about to be sent, and runs its route's checks. */
  async check(request: Request): Promise<pb.CheckBudgetResponse> {
    await this.#recorded(request.session ?? "");
    return this.#call(methods.checkBudget, pb.CheckBudgetRequest.create({ request }));
  }

  /** Learns from a model's reply. */
  record(record: pb.DeepPartial<pb.RecordRequestRequest>): Promise<pb.RecordRequestResponse> {
    return this.#call(methods.recordRequest, pb.RecordRequestRequest.create(record));
  }

  /** One step of a compaction, as budget.proto describes it. */
  compact(request: Request, summaryReplies: pb.RawReply[] = []): Promise<pb.CompactResponse> {
    return this.#call(methods.compact, pb.CompactRequest.create({ request, summaryReplies }));
  }

  /** One session, or the latest ones. */
  async report(session = ""): Promise<pb.GetReportResponse> {
    await this.#recorded();
    return this.#call(methods.getReport, pb.GetReportRequest.create({ session }));
  }

  /** As `check`, for a loop that must go on: it logs a trip, and gives nothing in place of an error. */
  async tryCheck(request: Request): Promise<pb.CheckBudgetResponse | undefined> {
    const checked = await this.#try(() => this.check(request));
    this.#relay(checked?.standing && trip(checked.standing));
    return checked;
  }

  /** As `record`, in the background. The session's next check waits for it. */
  recordLater(record: pb.DeepPartial<pb.RecordRequestRequest>): void {
    const sent = this.#try(() => this.record(record)).finally(() => this.#records.delete(sent));
    this.#records.set(sent, record.request?.session ?? "");
  }

  /** Waits for the records on their way, and stops a server that it started. */
  async close(): Promise<void> {
    await this.#recorded();
    this.#closed = true;
    this.#channel?.close();
    await this.#target.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #before(request: pb.ModelRequest, post: Post): Promise<Uint8Array | undefined> {
    const checked = await this.tryCheck(request);
    const replies: pb.RawReply[] = [];
    while (checked?.compact) {
      const step = await this.#try(() => this.compact(request, replies));
      if (!step) break;
      if (!step.summaryRequest.length) {
        this.#relay(step.note);
        return step.body;
      }
      replies.push(await post(step.summaryRequest, step.summaryTimeoutMs));
    }
    return checked?.body;
  }

  #relay(line: string | undefined): void {
    if (line && !this.#target.isLocal) this.#target.log(`toolwave: ${line}`);
  }

  async #recorded(session?: string): Promise<void> {
    const waited = this.#records.entries().filter(([, name]) => (session ?? name) === name);
    await Promise.all(waited.map(([sent]) => sent));
  }

  async #try<T>(work: () => Promise<T>): Promise<T | undefined> {
    if (performance.now() < this.#restsUntil) return undefined;
    try {
      const result = await work();
      this.#warned = false;
      return result;
    } catch (error) {
      if (!this.#warned) this.#target.log(`toolwave: going on unmeasured: ${messageOf(error)}`);
      this.#warned = true;
      if (isDown(error)) this.#restsUntil = performance.now() + REST_MS;
      return undefined;
    }
  }

  async #open(): Promise<Channel> {
    const access = await this.#target.access();
    if (this.#closed) throw new ToolwaveError("UNAVAILABLE", "the Budget was closed");
    // A local server that was started again has another port.
    if (this.#channel?.address !== access.address) this.#drop(this.#channel);
    return (this.#channel ??= new Channel(access, pb.BudgetDefinition));
  }

  #drop(channel: Channel | undefined): void {
    channel?.close();
    if (this.#channel === channel) this.#channel = undefined;
  }

  async #call<In, Out>(method: Method<In, Out>, request: In): Promise<Out> {
    const channel = await this.#open();
    try {
      return await channel.call(method, request, DEADLINE_MS);
    } catch (error) {
      // A new channel has no reconnection delay to sit out, and reads the token file afresh.
      if (isDown(error)) this.#drop(channel);
      throw error;
    }
  }
}

function isDown(error: unknown): boolean {
  return error instanceof ToolwaveError && DOWN.includes(error.reason);
}
