import * as pb from "./generated/toolwave/v1/dispatcher.js";
import { MAX_PAYLOAD_BYTES } from "./limits.js";

/** More than an item takes besides its payload. */
const ITEM_BYTES = 1024;

/** A stream message costs far more than an item in it, so all that is ready goes as one. */
export class Outbox {
  readonly #send: (message: pb.ConnectRequest) => void;
  #message: pb.ConnectRequest | undefined;
  #roomBytes = 0;

  constructor(send: (message: pb.ConnectRequest) => void) {
    this.#send = send;
  }

  /** The message to add an item to, given the size of the item's payload. */
  message(payloadBytes = 0): pb.ConnectRequest {
    const bytes = payloadBytes + ITEM_BYTES;
    if (bytes > this.#roomBytes) this.#flush();
    if (!this.#message) {
      this.#message = pb.ConnectRequest.create();
      this.#roomBytes = MAX_PAYLOAD_BYTES;
      setImmediate(() => this.#flush());
    }
    this.#roomBytes -= bytes;
    return this.#message;
  }

  #flush(): void {
    if (this.#message) this.#send(this.#message);
    this.#message = undefined;
  }
}
