import type { Result } from "./dsh.js";

interface Command {
  kind?: string;
  exitCode?: number | null;
}

/**
 * dsh counts neither a non-zero exit status as an error, nor a command that ran out of time and was
 * moved to the background. What comes after either must not take it as done.
 */
export function outcome({ isError, value }: Result): { isError: boolean; exitCode?: number } {
  const { kind, exitCode } = (value ?? {}) as Command;
  if (isError || kind === "promoted" || exitCode === null) return { isError: true };
  return typeof exitCode === "number" ? { isError: exitCode !== 0, exitCode } : { isError };
}
