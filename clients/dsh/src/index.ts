import { createHash, randomUUID } from "node:crypto";
import { mkdir, rename, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { Budget, type ConnectOptions, LocalServer } from "toolwave";
import { batches } from "./batches.js";
import type { Context } from "./dsh.js";
import { failFast } from "./fail-fast.js";
import { guard } from "./guard.js";
import { messageOf, say } from "./log.js";
import { meter } from "./meter.js";
import { reportCommand } from "./report.js";
import { serverFile, type Settings } from "./settings.js";

export { Config } from "./settings.js";
export const name = "toolwave";
export const inject = ["tools", "systemPrompt", "commands", "tokenMeter"];

export async function apply(ctx: Context, settings: Settings): Promise<void> {
  if (settings.failFast) failFast(ctx, settings);
  try {
    const { address } = settings;
    const options: ConnectOptions = address ? { address } : { server: await own(ctx, settings) };
    const budget = await Budget.connect(options);
    // One effect, since the last records need the server.
    ctx.effect(() => () => budget.close().then(() => options.server?.close()));
    guard(ctx, settings, budget);
    meter(ctx, settings, budget);
    reportCommand(ctx, settings, budget);
    await batches(ctx, settings, options);
  } catch (error) {
    say(`going on without run_tools and run_parallel: ${messageOf(error)}`);
  }
}

/** Its settings lie in dsh's home, because a model's commands may write the temporary folder. */
async function own(ctx: Context, settings: Settings): Promise<LocalServer> {
  const { program, maxSteps, telemetryPath } = settings;
  const text = serverFile(settings);
  const file = `${createHash("sha256").update(text).digest("hex").slice(0, 16)}.toml`;
  const config = ctx.dshHomePath("toolwave", file);
  await mkdir(dirname(config), { recursive: true });
  const draft = `${config}.${randomUUID()}`;
  await writeFile(draft, text);
  await rename(draft, config); // Another dsh may be reading it.
  return new LocalServer({
    program,
    settings: { config, maxSteps, telemetryPath: telemetryPath ?? undefined },
  });
}
