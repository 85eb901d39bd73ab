import { realpathSync } from "node:fs";
import { isDeepStrictEqual } from "node:util";
import { Attempts } from "./attempts.js";
import { messageOf, ToolwaveError } from "./errors.js";
import * as pb from "./generated/toolwave/v1/dispatcher.js";
import { Host } from "./hosting.js";
import type { BatchOptions, Input, RunOptions, Steps, Tasks, Turn } from "./requests.js";
import { batchRequest, streamOf, wholeNumber } from "./requests.js";
import { type BatchResult, batchResult, type StepsResult } from "./results.js";
import { Streams } from "./streams.js";
import { type ConnectOptions, Target } from "./target.js";
import type { Tool } from "./tools.js";

export interface DispatcherOptions<Context = unknown> extends ConnectOptions {
  /** They run in this process. */
  tools?: readonly Tool<Context>[];
  /** Where those tools look for relative paths, if not in the current folder. */
  folder?: string;
  /** How long a batch whose connection breaks waits for a server. The default is 30,000. */
  reconnectMs?: number;
  /** Called when the server's tools change, as an MCP server's may. */
  onToolsChanged?: () => void;
}

export type SchemaFormat = "openai" | "openai-responses" | "anthropic";

const { methods } = pb.DispatcherDefinition;

/** Runs a model's tool calls as concurrently as is safe, and answers every one. */
export class Dispatcher<Context = unknown> implements AsyncDisposable {
  readonly #streams: Streams;
  readonly #folder: string | undefined;
  readonly #reconnectMs: number;
  #listing = pb.ListToolsResponse.create();

  /** Connects and registers the tools. With no `address`, it starts a server first. */
  static async connect<Context = unknown>(
    options: DispatcherOptions<Context> = {},
  ): Promise<Dispatcher<Context>> {
    const dispatcher = new Dispatcher(options);
    try {
      await dispatcher.#streams.live();
    } catch (error) {
      await dispatcher.close();
      throw error;
    }
    return dispatcher;
  }

  private constructor(options: DispatcherOptions<Context>) {
    this.#folder = options.folder === undefined ? undefined : realFolder(options.folder);
    this.#reconnectMs = options.reconnectMs ?? 30_000;
    const target = new Target(options);
    const host = new Host((options.tools ?? []) as Tool[], target.log);
    this.#streams = new Streams(target, host, (listing) => {
      const before = this.#listing;
      this.#listing = listing;
      if (before.revision && !isDeepStrictEqual(before.tools, listing.tools)) {
        options.onToolsChanged?.();
      }
    });
  }

  /** The caller's tools and the server's, as dispatcher.proto describes them. */
  get listing(): pb.ListToolsResponse {
    return this.#listing;
  }

  /** A few lines for the system prompt, on when to batch calls. */
  get policy(): string {
    return this.#listing.policy;
  }

  /** The `tools` for a model request: the caller's, the server's and `run_tools`. */
  toolSchemas<Schema = Record<string, unknown>>(format: SchemaFormat = "openai"): Schema[] {
    const { schemasJson } = this.#listing;
    const json = schemasJson[format];
    if (json) return JSON.parse(json) as Schema[];
    const known = Object.keys(schemasJson).sort().join(", ");
    throw new ToolwaveError("UNKNOWN_FORMAT", `"${format}" is no format; use ${known}`);
  }

  /**
   * Runs the calls in a model's reply. Returns the messages to append, in the reply's format: the
   * assistant's own, then the results. Given the SDK's stream, it starts read-only calls early.
   */
  async runTurn<Message = Record<string, unknown>>(
    turn: Turn,
    options: RunOptions<Context> = {},
  ): Promise<Message[]> {
    return (await this.#run<Message[]>({ turn }, options, true)).answer;
  }

  /** Runs steps as the `run_tools` tool does, and returns that tool's result. */
  async runTools(steps: Steps, options: RunOptions<Context> = {}): Promise<StepsResult> {
    return (await this.#run<StepsResult>({ steps }, options, true)).answer;
  }

  /** Gives tasks to sub-agents, and returns each one's answer as a step. */
  async runParallel(tasks: Tasks, options: RunOptions<Context> = {}): Promise<StepsResult> {
    return (await this.#run<StepsResult>({ tasks }, options, true)).answer;
  }

  /** As the three above, with each call's status and times beside the answer. */
  runBatch(input: Input, options: RunOptions<Context> = {}): Promise<BatchResult> {
    return this.#run(input, options, false);
  }

  /** Says in which wave each call would run, and why it waits. Runs nothing. */
  async plan(input: Input, options: BatchOptions = {}): Promise<pb.PlannedCall[]> {
    const batch = batchRequest(input, options);
    const { channel, host } = await this.#streams.live();
    const request = { batch, tools: host.declarations, folder: this.#folder ?? process.cwd() };
    return (await channel.call(methods.planBatch, request)).calls;
  }

  /** Reads `limit` characters of an output that was clipped. Past its end, nothing. */
  async readOutput(handle: string, offset = 0, limit = 10_000): Promise<string> {
    wholeNumber("offset", offset, 0);
    wholeNumber("limit", limit);
    const { channel } = await this.#streams.live();
    return (await channel.call(methods.readOutput, { handle, offset, limit })).text;
  }

  /** Cancels the open runs, which still get their answers, and stops a server that it started. */
  close(): Promise<void> {
    return this.#streams.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #run<Answer>(input: Input, options: RunOptions, answerOnly: boolean) {
    const request = { ...batchRequest(input, options), answerOnly };
    const settings = { folder: this.#folder ?? process.cwd(), reconnectMs: this.#reconnectMs };
    const attempts = new Attempts(this.#streams, request, options, settings);
    return batchResult<Answer>(await attempts.answer(streamOf(input)));
  }
}

function realFolder(path: string): string {
  try {
    return realpathSync(path);
  } catch (error) {
    const problem = `the folder cannot be used: ${messageOf(error)}; check the path`;
    throw new ToolwaveError("INVALID_SETTING", problem);
  }
}
