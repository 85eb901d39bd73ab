/** dsh's own logger prints nothing to a terminal. */
export function say(line: string): void {
  console.error(`toolwave: ${line}`);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
