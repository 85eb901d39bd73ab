// Times a turn of no-op calls: turns.js ADDRESS CALLS REPEATS prints each turn's milliseconds.

import assert from "node:assert/strict";
import { Dispatcher, tool } from "../src/index.js";

const [address, calls, repeats] = process.argv.slice(2);
const schema = { type: "object", properties: { n: { type: "integer" } }, required: ["n"] };
const noop = tool({ name: "noop", schema, readOnly: true, run: () => Promise.resolve("ok") });
const reply = {
  role: "assistant",
  content: null,
  tool_calls: Array.from({ length: Number(calls) }, (_, n) => ({
    id: `c${n}`,
    type: "function",
    function: { name: "noop", arguments: JSON.stringify({ n }) },
  })),
};

await using dispatcher = await Dispatcher.connect({ address, tools: [noop] });
const times = [];
while (times.length < Number(repeats)) {
  const start = performance.now();
  const messages = await dispatcher.runTurn(reply);
  times.push(performance.now() - start);
  assert.equal(messages.filter(({ content }) => content === "ok").length, Number(calls));
}
console.log(JSON.stringify(times));
