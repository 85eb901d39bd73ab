// After one of the model's own calls fails, the rest of its step is not run. dsh starts them in the
// model's order, each that may write on its own, so no scheduler and no server is needed.

import type { Call, Context, Result, Session } from "./dsh.js";
import { outcome } from "./outcome.js";
import type { Settings } from "./settings.js";

const SKIPPED = { name: "FailFastSkippedError", code: "SKIPPED_AFTER_FAILURE" };

export function failFast(ctx: Context, { exitCodeIsError }: Settings): void {
  const failures = new WeakMap<Session, Call>();
  const sessionOf = (call: Call) => (call.parent === undefined ? call.agent?.session : undefined);

  function failed({ name }: Call, result: Result): boolean {
    const { isError, exitCode } = outcome(result);
    if (isError) return exitCodeIsError || exitCode === undefined;
    return ["run_tools", "run_parallel"].includes(name) && !(result.value as { ok: boolean }).ok;
  }

  ctx.on("session/event", (session, { type }) => {
    if (type === "step/start" || type === "step/end") failures.delete(session);
  });

  ctx.on("tools/result", (call, result) => {
    const session = sessionOf(call);
    if (session && !failures.has(session) && failed(call, result)) failures.set(session, call);
  });

  // First of all the listeners, so that nobody is asked to approve a call that will not run.
  ctx.on(
    "tools/pre-execute",
    (call, next) => {
      const session = sessionOf(call);
      const failure = session && failures.get(session);
      if (!failure) return next();
      const reason =
        `Not executed: the earlier call ${failure.name} (${failure.callId}) failed. ` +
        "Repair that, then send this call and the other skipped ones again.";
      return { kind: "deny", reason, info: SKIPPED };
    },
    { prepend: true },
  );
}
