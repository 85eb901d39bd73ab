import { Channel } from "./channel.js";
import { ToolwaveError } from "./errors.js";
import * as pb from "./generated/toolwave/v1/dispatcher.js";
import type { Host } from "./hosting.js";
import { REVISION } from "./limits.js";
import { Stream, unavailable } from "./stream.js";
import type { Target } from "./target.js";
import { within } from "./waiting.js";

const CONNECT_TIMEOUT_MS = 20_000;

/** Keeps one stream ready for new batches, and the retired ones until their batches end. */
export class Streams {
  closed = false;
  readonly #open = new Set<Stream>();
  #latest: Stream | undefined;
  #connecting: Promise<Stream> | undefined;

  constructor(
    readonly target: Target,
    readonly host: Host,
    readonly onListing: (listing: pb.ListToolsResponse) => void,
  ) {}

  /** All who wait share one attempt to connect. */
  live(): Stream | Promise<Stream> {
    if (this.#latest && !this.#latest.retired) return this.#latest;
    return (this.#connecting ??= this.#connect().finally(() => (this.#connecting = undefined)));
  }

  async close(): Promise<void> {
    this.closed = true;
    await Promise.all([...this.#open].map((stream) => stream.close()));
    await this.target.close();
  }

  async #connect(): Promise<Stream> {
    const access = await this.target.access();
    if (this.closed) throw unavailable("the Dispatcher was closed");
    const channel = new Channel(access, pb.DispatcherDefinition);
    const stream = new Stream(channel, this.host, this.onListing);
    this.#open.add(stream);
    void stream.closed.promise.then(() => this.#open.delete(stream));
    const listing =
      (await within(CONNECT_TIMEOUT_MS, stream.registered.promise)) ??
      unavailable(`${access.address} did not answer in 20 s; check the address`);
    if (!(listing instanceof ToolwaveError) && listing.revision >= REVISION) {
      return (this.#latest = stream);
    }
    await stream.close();
    if (listing instanceof ToolwaveError) throw listing;
    const problem = `the server at ${access.address} is older than this client; upgrade it`;
    throw new ToolwaveError("SERVER_TOO_OLD", problem);
  }
}
