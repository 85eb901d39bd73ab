import { z } from "zod";

const count = z.int().positive();
const chars = z.int().min(200);

const provider = z.strictObject({
  hardCeilingTokens: count.optional(),
  maxTtftMs: count.optional(),
  maxColdPrefillMs: count.optional(),
  action: z.enum(["warn", "compact"]).optional(),
  retainTokens: z.int().nonnegative().default(16_000),
});

export const Config = z
  .strictObject({
    program: z.string().optional(),
    address: z.string().optional(),
    perStepChars: chars.default(800),
    maxOutputChars: chars.optional(),
    maxSteps: count.optional(),
    exitCodeIsError: z.boolean().default(true),
    forceFallback: z.boolean().default(false),
    failFast: z.boolean().default(true),
    telemetryPath: z.string().nullish(),
    providers: z.record(z.string(), provider).default({}),
  })
  .superRefine(({ address, maxSteps, telemetryPath, providers }, issues) => {
    const refuse = (message: string, ...path: string[]) =>
      issues.addIssue({ code: "custom", message, path });
    const theirs = "with `address`, this is the server's setting; move it to its toolwave.toml";
    if (address && maxSteps) refuse(theirs, "maxSteps");
    if (address && telemetryPath) refuse(theirs, "telemetryPath");
    for (const [name, limits] of Object.entries(providers)) {
      const checked = limits.hardCeilingTokens ?? limits.maxTtftMs ?? limits.maxColdPrefillMs;
      if (address && (checked ?? limits.action)) refuse(theirs, "providers", name);
      if (!address && !checked) {
        const advice = "set hardCeilingTokens, maxTtftMs or maxColdPrefillMs";
        refuse(`it has no check; ${advice}`, "providers", name);
      }
    }
  })
  .prefault({});

export type Settings = z.output<typeof Config>;

/** The `toolwave.toml` of the plugin's own server, in which each provider is a route. */
export function serverFile({ providers }: Settings): string {
  const tables = Object.entries(providers).map(([name, limits]) => {
    const lines = Object.entries(limits).map(([key, value]) => {
      const setting = key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
      return `${setting} = ${JSON.stringify(value)}\n`;
    });
    return `[routes.${JSON.stringify(name)}]\n${lines.join("")}`;
  });
  return tables.join("\n");
}
