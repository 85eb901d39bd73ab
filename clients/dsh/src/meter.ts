// Tells the budget service what each step's model call took.

import type { Budget } from "toolwave";
import type { Chunk, Context, ModelCall, Usage } from "./dsh.js";
import type { Settings } from "./settings.js";

export function meter(ctx: Context, { providers }: Settings, budget: Budget): void {
  /** dsh leaves out a cached count of zero, so none means zero only where some have come. */
  const countsCache = new Set<string>();
  /** Their next reply reads a new context, and its wait must not cause another compaction. */
  const rewritten = new Set<string>();

  async function* measured(call: Required<ModelCall>, chunks: AsyncIterable<Chunk>) {
    const { provider: route, model, sessionId: session } = call;
    const start = performance.now();
    let ttftMs: number | undefined;
    let usage: Usage | undefined;
    try {
      for await (const chunk of chunks) {
        if (chunk.type.endsWith("-delta")) ttftMs ??= performance.now() - start;
        usage = chunk.usage ?? usage;
        yield chunk;
      }
    } finally {
      if (ttftMs !== undefined) {
        const { inputTokens = 0, cacheReadTokens = 0, cacheWriteTokens = 0 } = usage ?? {};
        const contextTokens = inputTokens + cacheReadTokens + cacheWriteTokens;
        if (cacheReadTokens || cacheWriteTokens) countsCache.add(route);
        const measurement = {
          inputTokens: contextTokens || undefined,
          cachedTokens: contextTokens && countsCache.has(route) ? cacheReadTokens : undefined,
          outputTokens: usage?.outputTokens || undefined,
          ttftMs: rewritten.delete(session) ? undefined : ttftMs,
          totalMs: performance.now() - start,
        };
        budget.recordLater({ request: { session, route, model, contextTokens }, measurement });
      }
    }
  }

  ctx.on("session/event", (session, { type }) => {
    if (type === "compaction/summary") rewritten.add(session.id);
  });

  ctx.on("llm/stream", (call, next) => {
    const isStep = call.sessionId && !call.purpose && providers[call.provider ?? ""];
    return isStep ? measured(call as Required<ModelCall>, next()) : next();
  });
}
