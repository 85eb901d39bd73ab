import { AsyncResource } from "node:async_hooks";
import type * as pb from "./generated/toolwave/v1/dispatcher.js";
import type { Call, Host } from "./hosting.js";
import { MAX_PAYLOAD_BYTES } from "./limits.js";
import { inputBytes, type RunOptions } from "./requests.js";
import type { Stream } from "./stream.js";

const KEPT_BYTES = 2 ** 25;

/** What the client keeps of a batch while it runs: enough to carry on over a new stream. */
export class OpenBatch {
  /** The caller's `AsyncLocalStorage` values and span, which its tools see too. */
  readonly scope = new AsyncResource("toolwave batch");
  /** The calls that were given to this process, by their index and step. */
  readonly known = new Map<number | string | undefined, Call>();
  /** The calls that the server has said are over. */
  readonly reports = new Map<number, pb.Progress>();
  /** How much more of its tools' results is kept. */
  roomBytes: number;
  fallback: pb.Fallback | undefined;
  stream: Stream | undefined;

  constructor(
    readonly host: Host,
    readonly start: pb.StartBatch & { batch: pb.Batch },
    readonly options: RunOptions,
  ) {
    this.roomBytes = Math.min(KEPT_BYTES, (MAX_PAYLOAD_BYTES - inputBytes(start.batch)) / 2);
  }
}
