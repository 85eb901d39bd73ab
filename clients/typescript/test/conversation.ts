// Holds a growing conversation through the budget's fetch: conversation.js ADDRESS URL TURNS.
// It prints the replies and the session's report. With an empty ADDRESS it starts a server.

import OpenAI from "openai";
import { Budget } from "../src/index.js";

const [address, url, turns] = process.argv.slice(2);
await using budget = await Budget.connect({ address: address || undefined });
const fetch = budget.fetch({ session: "talk" });
const openai = new OpenAI({ baseURL: `${url ?? ""}/v1`, apiKey: "secret", maxRetries: 0, fetch });

await openai.models.list();
const messages: OpenAI.ChatCompletionMessageParam[] = [];
const replies = [];
for (let turn = 0; turn < Number(turns); turn++) {
  messages.push({ role: "user", content: `question ${turn}` });
  const request = { model: "m", messages };
  const reply = await (turn % 2
    ? openai.chat.completions.stream(request).finalChatCompletion()
    : openai.chat.completions.create(request));
  const content = reply.choices[0]?.message.content ?? "";
  replies.push(content);
  messages.push({ role: "assistant", content });
}
const report = await budget.report("talk").catch(String);
console.log(JSON.stringify({ replies, report }));
