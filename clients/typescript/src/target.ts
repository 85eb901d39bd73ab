import type { Access } from "./access.js";
import { ToolwaveError } from "./errors.js";
import { LocalServer, type LocalServerOptions, type Log } from "./local-server.js";

/** With no `address` and no `server`, the client starts a server of its own. */
export interface ConnectOptions extends Partial<Access>, LocalServerOptions {
  /** One to share with other clients. Closing the client leaves it running. */
  server?: LocalServer;
}

/** The server that a client talks to. */
export class Target {
  readonly log: Log;
  readonly #server: LocalServer | Access;
  readonly #own: LocalServer | undefined;

  constructor(options: ConnectOptions) {
    const { address, token, tls, server } = options;
    this.log = options.log ?? console.warn;
    const given = address === undefined ? server : { address, token, tls };
    if (given && options.settings) {
      const problem = "`settings` are for a server that the client starts; set them on yours";
      throw new ToolwaveError("INVALID_SETTING", problem);
    }
    this.#server = given ?? (this.#own = new LocalServer(options));
  }

  /** A local server's warnings reach the log without the client's help. */
  get isLocal(): boolean {
    return this.#server instanceof LocalServer;
  }

  async access(): Promise<Access> {
    return this.#server instanceof LocalServer ? this.#server.access() : this.#server;
  }

  async close(): Promise<void> {
    await this.#own?.close();
  }
}
