// The /context-budget command.

import { type Budget, describe, type GetReportResponse, ToolwaveError } from "toolwave";
import type { Context } from "./dsh.js";
import { routeOf } from "./guard.js";
import { messageOf } from "./log.js";
import type { Settings } from "./settings.js";

const TURNS_SHOWN = 5;
const { duration, tokens } = describe;

export function reportCommand(ctx: Context, { providers }: Settings, budget: Budget): void {
  ctx.commands.register({
    name: "context-budget",
    description: "Show what this session's context costs, against its limits",
    async handler({ agent }) {
      const { provider = "" } = routeOf(agent);
      const limits = providers[provider];
      if (!limits) {
        const advice = "add it to `providers` in the toolwave plugin's settings";
        return { kind: "success", text: `The provider "${provider}" has no budget; ${advice}.` };
      }
      try {
        const report = await budget.report(agent.session.id);
        return { kind: "success", text: [...lines(report, limits.retainTokens)].join("\n") };
      } catch (error) {
        return error instanceof ToolwaveError && error.reason === "SESSION_NOT_FOUND"
          ? { kind: "success", text: "Nothing has been measured in this session yet." }
          : { kind: "error", text: messageOf(error) };
      }
    },
  });
}

function* lines({ sessions: [session], models: [model] }: GetReportResponse, retain: number) {
  if (!session?.standing) return;
  const { standing, action, turns } = session;
  const { contextTokens, coldPrefill: cold } = standing;
  yield `${standing.model} on ${standing.route}: ${tokens(contextTokens)}`;
  for (const check of standing.checks) {
    yield `  ${check.tripped ? "[TRIP]" : "[ok]  "} ${describe.check(check)}`;
  }
  if (cold) {
    const range = `${duration(cold.lowMs)} to ${duration(cold.highMs)}`;
    const rate = tokens((contextTokens * 1000) / cold.ms);
    yield `  cold prefill ${duration(cold.ms)} (${range}), at ${rate} a second`;
  }
  if (model?.caveat) yield `  unsure: ${model.caveat}`;
  yield `  ${describe.cost(standing)}`;
  yield `  on a trip: ${action}; a compaction keeps the last ${tokens(retain)}`;
  if (turns.length) yield "Recent steps";
  for (const { ageS, measurement, cache, cause } of turns.slice(-TURNS_SHOWN)) {
    const { inputTokens, cachedTokens, ttftMs } = measurement ?? {};
    const known = inputTokens !== undefined && cachedTokens !== undefined;
    const read = known ? tokens(inputTokens - cachedTokens) : "? tokens";
    const wait = ttftMs === undefined ? "?" : duration(ttftMs);
    const state = [cache, cause].filter(Boolean).join(": ");
    yield `  ${duration(ageS * 1000)} ago, ${read} uncached, first token in ${wait}, ${state}`;
  }
}
