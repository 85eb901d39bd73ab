// The budget's checks before each step, with dsh's engine to compact.

import { type Budget, describe } from "toolwave";
import type { Agent, Context, Measurement, Route, Session } from "./dsh.js";
import { messageOf, say } from "./log.js";
import type { Settings } from "./settings.js";

/** Of a session that is over a limit. */
interface History {
  /** After a compaction that failed or fell short, the next waits for this size. */
  retryAtTokens: number;
  /** The latest, which is not said twice running. */
  note?: string;
}

const RETRY_GROWTH = 1.1;

export function routeOf({ session, options }: Agent): Route {
  return session.requestHeader()?.config ?? options;
}

export function guard(ctx: Context, { providers }: Settings, budget: Budget): void {
  const histories = new WeakMap<Session, History>();

  async function beforeStep(agent: Agent, signal: AbortSignal): Promise<void> {
    const { session } = agent;
    const { provider: route = "", model } = routeOf(agent);
    const limits = providers[route];
    if (!limits) return;
    const isDue = async (contextTokens: number) =>
      (await budget.tryCheck({ session: session.id, route, model, contextTokens }))?.compact;
    const before = ctx.tokenMeter.measure(session);
    if (!before.totalTokens || !(await isDue(before.totalTokens))) {
      histories.delete(session);
      return;
    }
    const history = histories.get(session) ?? { retryAtTokens: 0 };
    histories.set(session, history);
    if (before.totalTokens < history.retryAtTokens) return;

    const note = await compact(agent, before, limits.retainTokens, signal);
    if (note !== history.note) say(`${describe.where({ route, session: session.id })}: ${note}`);
    history.note = note;
    const { totalTokens } = ctx.tokenMeter.measure(session);
    history.retryAtTokens = totalTokens * RETRY_GROWTH;
    // The service must hear of the new size, or it would take the next count for a truncation.
    if (totalTokens < before.totalTokens && !(await isDue(totalTokens))) histories.delete(session);
  }

  /** Returns what became of it, for the log. */
  async function compact(
    agent: Agent,
    size: Measurement,
    retainTokens: number,
    signal: AbortSignal,
  ) {
    const engine =
      ctx.get("agentPresets")?.serviceFor(agent, "compaction") ?? ctx.get("compaction");
    if (!engine) return "this agent has no compaction engine, so trips only warn";
    const region = oldPart(agent.session, size, retainTokens);
    if (!region) return "nothing to compact yet; lower retainTokens, or raise the limit";
    try {
      const done = await engine.compactRegion(...region, agent, signal);
      return `compacted ${done.shadowedSeqs.length} items (~${describe.tokens(done.shadowedTokenCount)})`;
    } catch (error) {
      return `compaction failed: ${messageOf(error)}; continuing`;
    }
  }

  ctx.on("agent/pre-step", async ({ agent, signal }, next) => {
    await beforeStep(agent, signal).catch((error: unknown) =>
      say(`the budget check failed: ${messageOf(error)}; continuing`),
    );
    return next();
  });
}

/** All between the system prompt and the last `retainTokens`, never parting a call from its result. */
function oldPart(session: Session, { nodes }: Measurement, retainTokens: number) {
  const typeOf = ({ seq }: { seq: number }) => session.eventAt(seq)?.type;
  const old = nodes.filter((node, index) => index > 0 || typeOf(node) !== "system/message");
  let keptTokens = 0;
  for (let kept = old.pop(); kept; kept = old.pop()) {
    keptTokens += kept.tokens;
    if (keptTokens >= retainTokens && typeOf(kept) !== "tool/result") break;
  }
  const [first, last] = [old.at(0), old.at(-1)];
  return first && last && ([first.seq, last.seq] as const);
}
