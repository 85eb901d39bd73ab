// What the shared scenarios leave out. tests/clients/test_typescript.py runs it, with MODEL_URL at a
// scripted model that calls `save` and then `load`.

import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { once } from "node:events";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import Anthropic from "@anthropic-ai/sdk";
import { context as tracing, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import OpenAI from "openai";
import { z } from "zod";
import type { CallContext, Progress, Step, Tool } from "../src/index.js";
import { Dispatcher, LocalServer, tool, ToolOutput } from "../src/index.js";
import { currentTraceparent } from "../src/trace.js";

const server = new LocalServer();
after(() => server.close());

const connect = (...tools: Tool[]) => Dispatcher.connect({ server, tools });
const steps = (...tools: string[]): Step[] => tools.map((name) => ({ tool: name }));
const opening = (name: string, index = 0) => {
  const call = { index, id: `c${index}`, type: "function", function: { name, arguments: "{}" } };
  return {
    object: "chat.completion.chunk",
    choices: [{ index: 0, delta: { tool_calls: [call] } }],
  };
};

void test("a tool gets typed arguments, the context and the caller's async values", async () => {
  const storage = new AsyncLocalStorage<string>();
  const greet = tool({
    name: "greet",
    schema: z.object({
      name: z.string().refine((name) => name !== "", "empty"),
      times: z.int().default(2),
    }),
    readOnly: true,
    run: ({ name, times }, { context, session }: CallContext<{ word: string }>) =>
      [context.word.repeat(times), name.toUpperCase(), session, storage.getStore()].join(" "),
  });
  await using dispatcher = await Dispatcher.connect({ server, tools: [greet] });
  const calls = ["al", 1, ""].map((name) => ({ tool: "greet", arguments: { name } }));
  const options = { context: { word: "hi" }, session: "s", onFailure: "continue" } as const;
  const result = await storage.run("mine", () => dispatcher.runTools(calls, options));
  assert.deepEqual(
    result.steps.map(({ status }) => status),
    ["ok", "invalid", "failed"],
  );
  assert.equal(result.steps[0]?.summary, "hihi AL s mine");
  assert.ok(dispatcher.toolSchemas("anthropic").some(({ name }) => name === "greet"));
  assert.match(dispatcher.policy, /run_tools/);
});

void test("each kind of value that a tool returns or throws has its result", async () => {
  const images = [{ mediaType: "image/png", data: Buffer.from("png") }];
  const runs = [
    () => ({ a: [1] }),
    () => 1n,
    () => undefined,
    () => new ToolOutput("", { images }),
    () => new ToolOutput("no", { exitCode: 3 }),
    () => JSON.parse("{") as unknown,
    () => "x".repeat(2 ** 26),
  ];
  await using dispatcher = await connect(...runs.map((run, n) => tool({ name: `t${n}`, run })));
  const all = { steps: steps(...runs.map((_, n) => `t${n}`)) };
  const { calls } = await dispatcher.runBatch(all, { onFailure: "continue" });
  const texts = [
    /^{"a":\[1]}$/,
    /^1n$/,
    /no output/,
    /image/,
    /^no/,
    /^Error: SyntaxError/,
    /64 MiB/,
  ];
  for (const [n, text] of texts.entries()) assert.match(calls[n]?.text ?? "", text);
  assert.equal(calls.map(({ status }) => status).join(), "ok,ok,ok,ok,failed,failed,failed");
  assert.equal(calls[0]?.structuredJson, '{"a":[1]}');
  assert.deepEqual(calls[3]?.images, images);
  assert.equal(calls[4]?.exitCode, 3);
});

void test("plan, progress, clipped output and request ids", async () => {
  let runs = 0;
  const long = tool({ name: "long", writes: "db", run: () => `${++runs}${"x".repeat(999)}` });
  await using dispatcher = await connect(long);
  const planned = await dispatcher.plan({ steps: steps("long", "long") });
  assert.deepEqual(
    planned.map(({ wave }) => wave),
    [0, 1],
  );
  const heard: Progress["status"][] = [];
  const options = { perCallChars: 200, requestId: "once" };
  const onProgress = ({ status }: Progress) => heard.push(status);
  const first = await dispatcher.runBatch({ steps: steps("long") }, { ...options, onProgress });
  assert.deepEqual(heard, ["queued", "running", "ok"]);
  assert.equal(await dispatcher.readOutput(first.calls[0]?.outputHandle ?? "", 0, 3), "1xx");
  assert.deepEqual(await dispatcher.runTools(steps("long"), options), first.answer);
  assert.equal(runs, 1);
  const other = dispatcher.runTools(steps("long", "long"), options);
  await assert.rejects(other, { reason: "REQUEST_ID_REUSED" });
  await assert.rejects(dispatcher.readOutput("none"), { reason: "OUTPUT_NOT_FOUND" });
});

void test("bad input is refused with a reason, and the client goes on", async () => {
  const same = tool({ name: "same", run: () => "ok" });
  await assert.rejects(connect(same, same), { reason: "INVALID_TOOL" });
  assert.throws(() => tool({ name: "t", timeoutMs: -1, run: () => 1 }), { reason: "INVALID_TOOL" });
  await assert.rejects(Dispatcher.connect({ address: "nowhere" }), { reason: "INVALID_SETTING" });
  const wrong = Dispatcher.connect({ settings: { maxSteps: 0 } });
  await assert.rejects(wrong, { reason: "INVALID_SETTING", message: /max_steps cannot be/ });
  const missing = Dispatcher.connect({ program: "/no/toolwave" });
  await assert.rejects(missing, { reason: "INVALID_SETTING", message: /install toolwave/ });
  const dispatcher = await connect(same);
  await assert.rejects(dispatcher.runTurn(Promise.resolve({})), /not awaited/);
  await assert.rejects(dispatcher.runTurn({ hello: 1 }), { reason: "UNKNOWN_FORMAT" });
  await assert.rejects(dispatcher.runTools(steps("same"), { maxParallel: 0.5 }), /maxParallel/);
  assert.ok((await dispatcher.runTools(steps("same"))).ok);
  await dispatcher.close();
  await assert.rejects(dispatcher.runTools(steps("same")), /closed/);
});

void test("nothing runs after an early abort or a denial, and closing answers a run", async () => {
  const started = new EventTarget();
  let runs = 0;
  const wait = tool({
    name: "wait",
    async run(_, { signal }) {
      runs++;
      started.dispatchEvent(new Event("start"));
      await sleep(60_000, undefined, { signal });
    },
  });
  const dispatcher = await connect(wait);
  const aborted = await dispatcher.runTools(steps("wait"), { signal: AbortSignal.abort() });
  assert.equal(aborted.steps[0]?.status, "cancelled");
  const denied = await dispatcher.runTools(steps("wait"), { approve: () => "not today" });
  assert.match(denied.steps[0]?.summary ?? "", /not today/);
  assert.equal(runs, 0);
  const open = dispatcher.runTools(steps("wait"));
  await once(started, "start");
  await dispatcher.close();
  assert.equal((await open).steps[0]?.status, "cancelled");
});

void test("every kind of SDK stream gives the messages to append", async () => {
  let saved = "";
  await using dispatcher = await connect(
    tool({ name: "save", writes: "db", run: ({ text }) => (saved = String(text)) }),
    tool({ name: "load", reads: "db", run: () => `loaded ${saved}` }),
  );
  const url = process.env.MODEL_URL ?? assert.fail("MODEL_URL is not set");
  const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey: "x" });
  const anthropic = new Anthropic({ baseURL: url, apiKey: "x" });
  const request = { model: "m", messages: [{ role: "user" as const, content: "go" }] };
  const chat = () => openai.chat.completions.create({ ...request, stream: true });
  const streams = [
    chat,
    async () => (await chat().asResponse()).body ?? "",
    () => openai.chat.completions.stream(request),
    () => openai.responses.create({ model: "m", input: "go", stream: true }),
    () => openai.responses.stream({ model: "m", input: "go" }),
    () => anthropic.messages.create({ ...request, max_tokens: 9, stream: true }),
    () => anthropic.messages.stream({ ...request, max_tokens: 9 }),
  ];
  for (const open of streams) {
    saved = "";
    let items = 0;
    const text = JSON.stringify(await dispatcher.runTurn(await open(), { onChunk: () => items++ }));
    assert.ok(items > 0);
    for (const part of ["loaded é", "On it.", '"name":"save"']) {
      assert.equal(text.split(part).length, 2, text);
    }
  }
});

void test("a read starts while the model writes, and a broken stream writes nothing", async () => {
  const reading = new EventTarget();
  await using dispatcher = await connect(
    tool({ name: "load", reads: "a", run: () => reading.dispatchEvent(new Event("read")) }),
    tool({ name: "save", writes: "b", run: () => (written = true) }),
  );
  let written = false;
  async function* broken() {
    const read = once(reading, "read");
    yield* ["save", "load", "save"].map(opening);
    await read;
    throw new Error("the model is gone");
  }
  await assert.rejects(dispatcher.runTurn(broken()), /the model is gone/);
  assert.equal(written, false);

  const cancelling = new AbortController();
  async function* stalled() {
    yield* ["save", "load", "save"].map(opening);
    await once(reading, "read");
    cancelling.abort();
    await once(reading, "never");
  }
  const { calls } = await dispatcher.runBatch({ turn: stalled() }, { signal: cancelling.signal });
  assert.deepEqual([calls[0]?.started, calls[1]?.started, written], [false, true, false]);
});

void test("a stream that is told to go away finishes its batches, nested ones too", async () => {
  const outer = tool({
    name: "outer",
    exclusive: true,
    async run(): Promise<string> {
      await sleep(300);
      const { via, steps: inner } = await dispatcher.runTools(steps("inner"));
      return `${via} ${inner[0]?.summary ?? ""}`;
    },
  });
  const inner = tool({ name: "inner", exclusive: true, run: (_, { context }) => context });
  const settings = { maxStreamAgeMs: 100 };
  await using dispatcher = await Dispatcher.connect({ tools: [outer, inner], settings });
  for (const context of ["one", "two"]) {
    const result = await dispatcher.runTools(steps("outer"), { context, session: "s" });
    assert.equal(result.steps[0]?.summary, `nested ${context}`);
  }
});

void test("the active span is the trace to join", (t) => {
  const span = { traceId: "ab".repeat(16), spanId: "cd".repeat(8), traceFlags: 1 };
  assert.equal(currentTraceparent(), "");
  t.mock.method(tracing, "active", () => trace.setSpanContext(ROOT_CONTEXT, span));
  assert.equal(currentTraceparent(), `00-${span.traceId}-${span.spanId}-01`);
});
