// Plays one scenario: player.js ADDRESS < scenario.json. tests/clients/player.py describes it.

import { Readable } from "node:stream";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import type { BatchOptions, CallContext, Input, Step, ToolCall } from "../src/index.js";
import { Dispatcher, tool, ToolError, ToolwaveError } from "../src/index.js";

type Scenario = Input & {
  tools: { name: string; reads?: string[]; writes?: string[]; exclusive?: boolean }[];
  stream?: object[];
  on_failure?: BatchOptions["onFailure"];
  call_timeout_ms?: number;
  reconnect_s?: number;
  request_id?: string;
  traceparent?: string;
  deny?: string[];
};

interface Action {
  log?: string;
  signal?: string;
  cancel?: boolean;
  ms?: number;
  nested?: Step[];
  fail?: string;
  crash?: string;
  repeat?: number;
  text?: string;
}

async function play(address: string | undefined, scenario: Scenario) {
  const runs: string[] = [];
  const cancelling = new AbortController();

  async function run(action: Action, { signal }: CallContext): Promise<string | undefined> {
    if (action.log) runs.push(action.log);
    if (action.signal) console.log(JSON.stringify({ signal: action.signal }));
    if (action.cancel) cancelling.abort();
    if (action.ms) await sleep(action.ms, undefined, { signal });
    if (action.nested) return (await dispatcher.runTools(action.nested)).steps[0]?.summary;
    if (action.fail) throw new ToolError(action.fail);
    if (action.crash) throw new TypeError(action.crash);
    return (action.text ?? "done").repeat(action.repeat ?? 1);
  }

  await using dispatcher = await Dispatcher.connect({
    address,
    tools: scenario.tools.map((declared) => tool({ ...declared, run })),
    reconnectMs: (scenario.reconnect_s ?? 30) * 1000,
  });
  const { stream, deny } = scenario;
  const result = await dispatcher.runBatch(stream ? { turn: Readable.from(stream) } : scenario, {
    onFailure: scenario.on_failure,
    callTimeoutMs: scenario.call_timeout_ms,
    requestId: scenario.request_id,
    traceparent: scenario.traceparent,
    approve: deny && ((call: ToolCall) => !deny.includes(call.id)),
    signal: cancelling.signal,
  });
  const calls = result.calls.map(({ id, status, started, text, chars }) => {
    return { id, status, started, text, chars };
  });
  return { ok: result.ok, answer: result.answer, calls, runs };
}

try {
  console.log(JSON.stringify(await play(process.argv[2], (await json(process.stdin)) as Scenario)));
} catch (error) {
  if (!(error instanceof ToolwaveError)) throw error;
  console.log(JSON.stringify({ error: error.reason, message: error.message }));
}
