// A conversation's standing in words.

import type * as pb from "./generated/toolwave/v1/budget.js";

export function duration(ms: number): string {
  if (ms < 999.5) return `${ms.toFixed(0)} ms`;
  if (ms < 100_000) return `${(ms / 1000).toFixed(ms < 10_000 ? 2 : 1)} s`;
  return `${(ms / 60_000).toFixed(1)} min`;
}

export function tokens(count: number): string {
  return `${Math.round(count).toLocaleString("en-US")} tokens`;
}

export function check({ name, value, limit, tripped }: pb.Check): string {
  const amount = name === "ceiling" ? tokens : duration;
  const shown = value === undefined ? "unknown" : amount(value);
  return `${name} ${shown}${tripped ? " >" : "; limit"} ${amount(limit)}`;
}

export function cost({ coldPrefill, compaction }: pb.Standing): string {
  if (!coldPrefill) return "the cost of compacting is unknown until there is a sample";
  if (!compaction) return "compacting now would not shrink it";
  const { ms, tokensAfter, way, paybackTurns: turns } = compaction;
  const pays =
    turns === undefined
      ? "not pay back in time"
      : `pay back after ${turns} turn${turns === 1 ? "" : "s"}`;
  return `compacting now to ~${tokens(tokensAfter)} by ${way} would take ${duration(ms)}, and ${pays}`;
}

/** Quoted, so that a caller's names cannot forge a log line. */
export function where({ route, session }: Pick<pb.Standing, "route" | "session">): string {
  return `route ${JSON.stringify(route)} session ${JSON.stringify(session)}`;
}

export function trip(standing: pb.Standing): string | undefined {
  const trips = standing.checks.filter(({ tripped }) => tripped).map(check);
  return trips.length ? `${where(standing)}: ${trips.join(", ")}; ${cost(standing)}` : undefined;
}
