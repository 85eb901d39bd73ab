import * as pb from "./generated/toolwave/v1/dispatcher.js";
import { checkSize } from "./limits.js";
import { asJson } from "./requests.js";

/** Reads a model's streamed turn, and keeps it in case the batch must be sent again. */
export class ModelStream {
  /** What the model's stream threw. */
  fault: { error: unknown } | undefined;
  readonly #over: PromiseWithResolvers<void> = Promise.withResolvers();
  readonly #events: string[] = [];
  readonly #sse: Uint8Array[] = [];
  #more = true;
  #stopped = false;

  /** Resolves once it has been read, has broken or was stopped. */
  get over(): Promise<void> {
    return this.#over.promise;
  }

  get soFar(): pb.Chunks {
    return { eventsJson: [...this.#events], sse: Buffer.concat(this.#sse), more: this.#more };
  }

  async read(
    source: AsyncIterable<unknown>,
    show: ((item: never) => unknown) | undefined,
    send: (piece: pb.Chunks, bytes: number) => void,
  ): Promise<void> {
    let total = 0;
    try {
      for await (const item of source) {
        // The SDKs' helpers go on changing their events, so each is put into text at once.
        const data = item instanceof Uint8Array ? item : asJson(item);
        if (show && !this.#stopped) await show(item as never);
        if (this.#stopped) return;
        const bytes = Buffer.byteLength(data);
        checkSize("the streamed turn", (total += bytes), "limit the model's output");
        const isEvent = typeof data === "string";
        if (isEvent) this.#events.push(data);
        else this.#sse.push(data);
        const piece = isEvent ? { eventsJson: [data] } : { sse: data };
        send(pb.Chunks.create({ ...piece, more: true }), bytes);
      }
      if (this.#stopped) return;
      this.#more = false;
      send(pb.Chunks.create(), 0);
    } catch (error) {
      if (!this.#stopped) this.fault = { error };
    } finally {
      this.#over.resolve();
    }
  }

  /** An iterator cannot be interrupted, so it is closed when its next item comes. */
  stop(): void {
    this.#stopped = true;
    this.#over.resolve();
  }
}
