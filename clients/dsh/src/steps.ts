// dsh's tools and sub-agents, as tools that the dispatcher can call.

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { type Tool, tool, ToolError, ToolOutput } from "toolwave";
import { type Context, type Execution, textOf } from "./dsh.js";
import { outcome } from "./outcome.js";

/** Any other tool is opaque: it overlaps all but these writes. */
const EFFECTS = new Map<string, { reads?: string; writes?: string }>([
  ["read", { reads: "file:{file_path}" }],
  ["read_image", { reads: "file:{file_path}" }],
  ["grep", { reads: "file:{path}" }],
  ["glob", { reads: "file:{path}" }],
  ["write", { writes: "file:{file_path}" }],
  ["edit", { writes: "file:{file_path}" }],
  ["web_fetch", { reads: "web" }],
  ["web_search", { reads: "web" }],
  ["working_directory", { writes: "*" }],
]);
const NO_STEPS = ["run_tools", "run_parallel", "read_output", "run_code"];
const REGISTRABLE = /^[\w.-]{1,128}$/;

/** The tools that the caller's agent sees now. dsh checks their arguments itself. */
export function stepTools(ctx: Context, caller: Execution): Tool[] {
  const { agent, rootCallId, token: parent } = caller;
  let started = 0;

  async function execute(name: string, args: unknown, signal: AbortSignal): Promise<ToolOutput> {
    const callId = `${caller.callId}:${started++}`;
    const call = { name, arguments: args, callId, rootCallId, parent, agent, signal };
    const result = await ctx.tools.execute(call);
    const { content } = result;
    if (!result.isError && content.some(({ type }) => type === "image")) {
      // As dsh shows the model an image that a program has read.
      const source = { kind: "ptc-mode" };
      caller.deferContext({ id: randomUUID(), role: "user", content, source });
    }
    for (const message of result.additionalContexts ?? []) caller.deferContext(message);
    if (result.concludesTurn) caller.concludeTurn();
    return new ToolOutput(textOf(content), outcome(result));
  }

  return ctx.tools
    .schemas(agent)
    .filter(({ name }) => REGISTRABLE.test(name) && !NO_STEPS.includes(name))
    .map(({ name }) =>
      tool({ name, ...EFFECTS.get(name), run: (args, call) => execute(name, args, call.signal) }),
    );
}

/** dsh's own `subagent` tool returns before its agent has answered, so this goes to the service. */
export function subagentTool(ctx: Context, caller?: Execution): Tool {
  return tool<{ prompt: string; description?: string }>({
    name: "subagent",
    async run({ prompt, description }, { signal }) {
      const subagents = ctx.get("subagents");
      const parent = caller?.agent;
      if (!subagents || !parent || !ctx.tools.get("subagent", parent)) {
        throw new ToolError("this agent has no sub-agents; do the task yourself");
      }
      const interrupted = once(signal, "abort").then(() => ({ output: [], stopReason: "aborted" }));
      const maxDepth = subagents.resolveMaxDepth();
      const child = await subagents.startActivation({
        provider: "spawn",
        label: description || "task",
        delivery: "caller",
        signal,
        request: { prompt: [{ type: "text", text: prompt }], parent, maxDepth },
      });
      try {
        const { output, stopReason } = await Promise.race([child.result, interrupted]);
        const text = textOf(output.filter(({ type }) => type === "text"));
        if (stopReason === "completed") return text;
        throw new ToolError(`the sub-agent did not finish (${stopReason}). ${text}`);
      } finally {
        await child.dispose();
      }
    },
  });
}
