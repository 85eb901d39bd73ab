import { type ChildProcessByStdio, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import type { Socket } from "node:net";
import type { Readable, Writable } from "node:stream";
import { createInterface } from "node:readline";
import type { Access } from "./access.js";
import { ToolwaveError } from "./errors.js";
import { within } from "./waiting.js";

export type Log = (line: string) => void;

export interface LocalServerOptions {
  /** The `toolwave` command, if it is not on the PATH. */
  program?: string;
  /** Flags of `toolwave serve`, in camel case: `{ workspace: ".", allow: "write,shell" }`. */
  settings?: Record<string, string | number | boolean | undefined>;
  /** Gets each warning. The default is `console.warn`. */
  log?: Log;
}

interface Started {
  child: ChildProcessByStdio<Writable, null, Readable>;
  access: Promise<Access | ToolwaveError>;
  ended: Promise<void>;
}

const START_TIMEOUT_MS = 60_000;
const STOP_TIMEOUT_MS = 30_000;

/**
 * A `toolwave serve` of this process's own, which several clients may share. It starts on first
 * use, and again if it has died. It ends with this process, however that ends.
 */
export class LocalServer implements AsyncDisposable {
  readonly #options: LocalServerOptions;
  #started: Started | undefined;
  #closed = false;

  constructor(options: LocalServerOptions = {}) {
    this.#options = options;
  }

  async access(): Promise<Access> {
    if (this.#closed) throw new ToolwaveError("UNAVAILABLE", "the local server was closed");
    const { child, access } = (this.#started ??= this.#start());
    const outcome = await within(START_TIMEOUT_MS, access);
    if (outcome instanceof ToolwaveError) throw outcome;
    if (outcome) return outcome;
    child.kill("SIGKILL");
    const problem = "`toolwave serve` did not start in a minute; run it by hand to see why";
    throw new ToolwaveError("UNAVAILABLE", problem);
  }

  /** Resolves once the process is gone. */
  async close(): Promise<void> {
    this.#closed = true;
    if (!this.#started) return;
    const { child, ended } = this.#started;
    child.ref();
    child.stdin.end();
    await within(STOP_TIMEOUT_MS, ended);
    child.kill("SIGKILL");
    await ended;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #start(): Started {
    const { program = "toolwave", settings = {}, log = console.warn } = this.#options;
    const token = randomBytes(24).toString("hex");
    const own = ["--listen", "127.0.0.1:0", "--until-stdin-closes", "--log-format", "text"];
    const child = spawn(program, ["serve", ...flags(settings), ...own], {
      env: { ...process.env, TOOLWAVE_TOKEN: token },
      stdio: ["pipe", "ignore", "pipe"],
      // A Ctrl-C that the program handles, to cancel a turn, must not reach the server.
      detached: true,
    });
    child.unref();
    for (const pipe of [child.stdin, child.stderr]) (pipe as unknown as Socket).unref();
    const access = Promise.withResolvers<Access | ToolwaveError>();
    let early: string[] | undefined = [];
    createInterface(child.stderr).on("line", (line) => {
      const address = /listening on (\S+)/.exec(line)?.[1];
      if (early && address) {
        for (const warning of early) log(warning);
        early = undefined;
        access.resolve({ address, token, tls: false });
      } else if (early) early.push(line);
      else if (!this.#closed) log(line);
    });
    child.stdin.on("error", () => undefined); // The process is gone, which `close` reports.
    child.on("error", (error) => {
      const advice = "install toolwave, or give its path as `program`, or a server's `address`";
      const problem = `cannot run the program "${program}" (${error.message}); ${advice}`;
      access.resolve(new ToolwaveError("INVALID_SETTING", problem));
    });
    const ended: PromiseWithResolvers<void> = Promise.withResolvers();
    const gone = () => {
      if (this.#started?.child === child) this.#started = undefined;
      ended.resolve();
    };
    child.on("exit", gone).on("close", (status) => {
      const problem = `\`toolwave serve\` ended as it started: ${early?.join("\n") ?? ""}`;
      access.resolve(new ToolwaveError(status === 2 ? "INVALID_SETTING" : "UNAVAILABLE", problem));
      gone();
    });
    return { child, access: access.promise, ended: ended.promise };
  }
}

function flags(settings: NonNullable<LocalServerOptions["settings"]>): string[] {
  return Object.entries(settings).flatMap(([name, value]) => {
    const flag = name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
    if (typeof value === "boolean") return [value ? `--${flag}` : `--no-${flag}`];
    return value === undefined ? [] : [`--${flag}=${value}`];
  });
}
