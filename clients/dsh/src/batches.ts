// `run_tools`, `run_parallel`, `read_output` and the policy, all in the dispatcher's own words.

import type { ConnectOptions, Input, RunOptions, StepsResult, Tool } from "toolwave";
import { Dispatcher } from "toolwave";
import type { Context, Execution } from "./dsh.js";
import type { Settings } from "./settings.js";
import { stepTools, subagentTool } from "./steps.js";

const FOR_PROGRAMS =
  "- In a program, write `await tools.run_tools({steps: [...]})`. Its commands overlap, " +
  "which those under Promise.all do not.";
/** Just before dsh's notes on single tools. */
const POLICY_ORDER = 950;

const FORCE_FALLBACK = {
  type: "boolean",
  description: "For diagnosis only: run the steps one at a time.",
};

const typed = (type: string) => ({ type });
const STEP = {
  type: "object",
  properties: {
    index: typed("integer"),
    tool: typed("string"),
    ok: typed("boolean"),
    skipped: typed("boolean"),
    status: typed("string"),
    ms: typed("integer"),
    chars: typed("integer"),
    summary: typed("string"),
  },
};
const RESULT = {
  schema: {
    type: "object",
    properties: {
      ok: typed("boolean"),
      totalMs: typed("integer"),
      via: typed("string"),
      steps: { type: "array", items: STEP },
    },
  },
  render: (_: unknown, result: StepsResult) => [{ type: "text", text: JSON.stringify(result) }],
};

export async function batches(ctx: Context, settings: Settings, server: ConnectOptions) {
  const { perStepChars, maxOutputChars } = settings;
  await using asked = await Dispatcher.connect({ ...server, tools: [subagentTool(ctx)] });

  function offered(name: string) {
    const found = asked.listing.tools.find((each) => each.name === name);
    if (!found) throw new Error(`the dispatcher offers no ${name}; upgrade it`);
    const parameters = JSON.parse(found.schemaJson) as { properties: Record<string, object> };
    return { name, description: found.description, parameters };
  }

  /** Each agent has its own tools and folder, and both change, so each batch has its own stream. */
  async function run(caller: Execution, tools: Tool[], input: Input, options: RunOptions) {
    const { agent, signal } = caller;
    const folder = agent && (await ctx.get("workingDirectory")?.ensure(agent, signal));
    const allowed = ["read_output", ...tools.map(({ declaration }) => declaration.name)];
    await using dispatcher = await Dispatcher.connect({ ...server, tools, folder });
    const { answer } = await dispatcher.runBatch(input, {
      ...options,
      signal,
      session: agent?.session.id,
      // A tool of the server's own would go round dsh's sandbox and approvals.
      approve: ({ tool }) => allowed.includes(tool) || `dsh has no tool ${tool}`,
    });
    return answer as StepsResult;
  }

  /** The dispatcher cannot see that a program made the call. */
  function via(result: StepsResult, caller: Execution): StepsResult {
    return caller.parent === undefined ? result : { ...result, via: "nested" };
  }

  const runTools = offered("run_tools");
  const { properties } = runTools.parameters;
  properties.perStepChars = { ...properties.perStepChars, default: perStepChars };
  properties.forceFallback = FORCE_FALLBACK;
  ctx.tools.register({
    ...runTools,
    output: RESULT,
    async execute({ forceFallback = settings.forceFallback, ...args }, caller) {
      const { exitCodeIsError } = settings;
      const steps = { steps: [], perStepChars, exitCodeIsError, ...args };
      const options = { maxOutputChars, maxParallel: forceFallback === true ? 1 : undefined };
      const result = await run(caller, stepTools(ctx, caller), { steps }, options);
      return forceFallback === true ? result : via(result, caller);
    },
  });

  ctx.tools.register({
    ...offered("run_parallel"),
    output: RESULT,
    async execute(args, caller) {
      const input = { tasks: { tasks: [], ...args } };
      return via(await run(caller, [subagentTool(ctx, caller)], input, { maxOutputChars }), caller);
    },
  });

  ctx.tools.register<string>({
    ...offered("read_output"),
    output: { schema: typed("string"), render: (_, text) => [{ type: "text", text }] },
    isConcurrencySafe: () => true,
    async execute(args, caller) {
      const input = { steps: [{ tool: "read_output", arguments: args }] };
      const { ok, steps } = await run(caller, [], input, {});
      const text = steps.map(({ summary }) => summary).join("");
      if (!ok) throw new Error(text.replace(/^Error: /i, ""));
      return text;
    },
  });

  if (asked.policy) {
    const text = `${asked.policy}\n${FOR_PROGRAMS}`;
    ctx.systemPrompt.section({ name: "toolwave", order: POLICY_ORDER, text, interpolate: false });
  }
}
