// One model turn in which a write fails, so the call that depends on it is skipped.
//
//   npm install && npm start
//
// It uses the server at TOOLWAVE_ADDRESS. Without that, it starts `toolwave serve` itself.

import { Dispatcher, tool, ToolError } from "toolwave";
import { z } from "zod";

const notes = new Map<string, string>();

const save = tool({
  name: "save",
  description: "Save a note.",
  schema: z.object({ name: z.string(), text: z.string() }),
  writes: "note:{name}",
  run({ name, text }) {
    if (!text) throw new ToolError("a note cannot be empty");
    notes.set(name, text);
    return `saved ${name}`;
  },
});

const publish = tool({
  name: "publish",
  description: "Publish a note.",
  schema: z.object({ name: z.string() }),
  reads: "note:{name}",
  writes: "site:{name}",
  run: ({ name }) => `published ${name}: ${notes.get(name)}`,
});

// As `llm.chat.completions.create({ ..., tools: dispatcher.toolSchemas() })` would return it.
const calls = [
  ["save", { name: "plan", text: "" }],
  ["save", { name: "news", text: "We shipped." }],
  ["publish", { name: "plan" }],
  ["publish", { name: "news" }],
];
const reply = {
  role: "assistant",
  tool_calls: calls.map(([name, args], n) => ({
    id: `call_${n}`,
    type: "function",
    function: { name, arguments: JSON.stringify(args) },
  })),
};

await using dispatcher = await Dispatcher.connect({
  address: process.env.TOOLWAVE_ADDRESS || undefined,
  tools: [save, publish],
});
const result = await dispatcher.runBatch({ turn: reply });
for (const { id, tool, status, text } of result.calls) console.log(id, tool, status, text);
