// Listens to an SDK's `fetch`, where every helper, retry and kind of stream looks the same.
// Replies go to the service as timed bytes, so nothing is parsed here.

import { createHash } from "node:crypto";
import * as pb from "./generated/toolwave/v1/budget.js";
import { MAX_PAYLOAD_BYTES } from "./limits.js";
import { currentTraceparent } from "./trace.js";

export interface FetchOptions {
  /** The conversation's name, as given to the dispatcher. */
  session?: string;
  /** A route of the server's settings. By default, the request's URL decides. */
  route?: string;
  /** What really sends the requests, if not the global `fetch`. */
  fetch?: typeof fetch;
}

/** Sends another body where a request was going. */
export type Post = (body: Uint8Array, timeoutMs: number) => Promise<pb.RawReply>;

interface Tap {
  /** Gives the body to send in the request's place, if it has been compacted. */
  before(request: pb.ModelRequest, post: Post): Promise<Uint8Array | undefined>;
  after(record: pb.DeepPartial<pb.RecordRequestRequest>): void;
}

const TURN = /\/(chat\/completions|responses|messages|api\/chat|api\/generate)\/*$/;
/** Such a request holds the conversation, so it needs the same rewrite, but it is no turn. */
const ASIDE = /\/(messages\/count_tokens|responses\/input_tokens|responses\/compact)$/;
const CREDENTIALS = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];
const REFUSED_AS_MALFORMED = [400, 422];

export function tapped(options: FetchOptions, tap: Tap): typeof fetch {
  return async (input, init = {}) => {
    const send = options.fetch ?? fetch;
    const given = input instanceof Request ? input : undefined;
    const url = new URL(input instanceof Request ? input.url : input);
    const isTurn = TURN.test(url.pathname);
    const posts = (init.method ?? given?.method)?.toUpperCase() === "POST";
    const body = posts && (isTurn || ASIDE.test(url.pathname)) && (await bodyOf(init, given));
    if (!body) return send(input, init);

    const headers = new Headers(init.headers ?? given?.headers);
    headers.delete("content-length");
    const keys = CREDENTIALS.map((name) => headers.get(name) ?? "").join("\n");
    const request = pb.ModelRequest.create({
      session: options.session,
      route: options.route ?? url.origin,
      path: url.pathname,
      body,
      credentialDigest: createHash("sha256").update(keys).digest("hex"),
    });
    const traceparent = currentTraceparent();

    const compacted = await tap.before(request, async (summaryRequest, timeoutMs) => {
      const own = new Headers(headers);
      own.delete("idempotency-key"); // It is a request of its own, and no retry of this one.
      const signals = [AbortSignal.timeout(timeoutMs), init.signal ?? given?.signal ?? []].flat();
      const signal = AbortSignal.any(signals);
      try {
        const response = await send(input, { ...init, headers: own, body: summaryRequest, signal });
        const chunks = [{ data: new Uint8Array(await response.arrayBuffer()) }];
        return pb.RawReply.create({ ...described(response), chunks });
      } catch {
        return pb.RawReply.create(); // The service then says that there was no reply.
      }
    });

    let sentOriginal = !compacted?.length;
    const timer = new ReplyTimer(MAX_PAYLOAD_BYTES - body.length, (reply) => {
      if (isTurn) tap.after({ request, reply, traceparent, sentOriginal });
    });
    try {
      if (!sentOriginal) {
        const response = await send(input, { ...init, headers, body: compacted });
        if (!REFUSED_AS_MALFORMED.includes(response.status)) return timer.follow(response);
        await response.body?.cancel();
        sentOriginal = true;
        timer.restart();
      }
      return timer.follow(await send(input, init));
    } catch (error) {
      timer.end();
      throw error;
    }
  };
}

/** A body that is a stream can be read only once, so such a request goes unmeasured. */
async function bodyOf({ body }: RequestInit, given?: Request): Promise<Uint8Array | undefined> {
  if (typeof body === "string") return Buffer.from(body);
  if (body) return body instanceof Uint8Array ? body : undefined;
  return given?.clone().bytes();
}

function described({ status, headers }: Response) {
  return { status, contentType: headers.get("content-type") ?? "" };
}

class ReplyTimer {
  readonly #reply = pb.RawReply.create();
  #onEnd: ((reply: pb.RawReply) => void) | undefined;
  #roomBytes: number;
  #start = performance.now();

  constructor(roomBytes: number, onEnd: (reply: pb.RawReply) => void) {
    this.#roomBytes = roomBytes;
    this.#onEnd = onEnd;
  }

  restart(): void {
    this.#start = performance.now();
  }

  /** The same response, with a body that is timed as it is read. */
  follow(response: Response): Response {
    Object.assign(this.#reply, described(response));
    if (!(response.body instanceof ReadableStream)) {
      this.end();
      return response;
    }
    const reader = (response.body as ReadableStream<Uint8Array>).getReader();
    reader.closed.catch(() => this.end());
    const body = new ReadableStream<Uint8Array>({
      pull: async (controller) => {
        const { done, value } = await reader.read();
        if (done) {
          this.end();
          controller.close();
        } else controller.enqueue(this.#note(value));
      },
      cancel: (reason) => {
        this.end();
        return reader.cancel(reason);
      },
    });
    return Object.defineProperty(new Response(body, response), "url", { value: response.url });
  }

  end(): void {
    this.#reply.totalMs = performance.now() - this.#start;
    this.#onEnd?.(this.#reply);
    this.#onEnd = undefined;
  }

  #note(data: Uint8Array): Uint8Array {
    this.#roomBytes -= data.length + 32;
    const atMs = performance.now() - this.#start;
    if (this.#roomBytes > 0) this.#reply.chunks.push({ atMs, data });
    return data;
  }
}
