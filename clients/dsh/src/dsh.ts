// The parts of dsh 0.2 that the plugin uses. Its own packages cannot be imported from outside it.

export interface Block {
  type: string;
  text?: string;
}

export interface Route {
  provider?: string;
  model?: string;
}

export interface Session {
  id: string;
  requestHeader(): { config: Route } | undefined;
  eventAt(seq: number): { type: string } | undefined;
}

export interface Agent {
  session: Session;
  options: Route;
}

export interface Call {
  name: string;
  arguments: unknown;
  callId: string;
  rootCallId: string;
  /** The token of the call that made this one, unless the model did. */
  parent?: symbol;
  agent?: Agent;
  signal: AbortSignal;
}

export interface Execution extends Call {
  token: symbol;
  deferContext(message: object): void;
  concludeTurn(): void;
}

export interface Result {
  isError: boolean;
  content: Block[];
  value?: unknown;
  additionalContexts?: object[];
  concludesTurn?: boolean;
}

export interface ToolDefinition<Value> {
  name: string;
  description: string;
  parameters: object;
  output: { schema: object; render(args: unknown, value: Value): Block[] };
  isConcurrencySafe?(): boolean;
  execute(args: Record<string, unknown>, execution: Execution): Promise<Value>;
}

export interface Usage {
  /** Without the cached ones. */
  inputTokens: number;
  outputTokens: number;
  cacheReadTokens?: number;
  cacheWriteTokens?: number;
}

export interface Chunk {
  type: string;
  usage?: Usage;
}

export interface ModelCall extends Route {
  sessionId?: string;
  /** Set for a request that is no step, such as a summary. */
  purpose?: string;
}

export interface Measurement {
  totalTokens: number;
  nodes: { seq: number; tokens: number }[];
}

export interface Compaction {
  compactRegion(
    firstSeq: number,
    lastSeq: number,
    agent: Agent,
    signal: AbortSignal,
  ): Promise<{ shadowedSeqs: number[]; shadowedTokenCount: number }>;
}

interface Subagents {
  resolveMaxDepth(): number | undefined;
  startActivation(spec: {
    provider: string;
    label: string;
    delivery: "caller";
    signal: AbortSignal;
    request: { prompt: Block[]; parent: Agent; maxDepth?: number };
  }): Promise<{
    result: Promise<{ output: Block[]; stopReason: string }>;
    dispose(): Promise<void>;
  }>;
}

type Next = () => Promise<unknown>;

interface Events {
  "session/event": (session: Session, event: { type: string }) => void;
  "tools/pre-execute": (call: Call, next: Next) => unknown;
  "tools/result": (call: Call, result: Result) => void;
  "agent/pre-step": (step: { agent: Agent; signal: AbortSignal }, next: Next) => unknown;
  "llm/stream": (call: ModelCall, next: () => AsyncIterable<Chunk>) => AsyncIterable<Chunk>;
}

interface OptionalServices {
  compaction: Compaction;
  subagents: Subagents;
  agentPresets: { serviceFor(agent: Agent, name: "compaction"): Compaction | undefined };
  workingDirectory: { ensure(agent: Agent, signal: AbortSignal): Promise<string> };
}

export interface Context {
  tools: {
    register<Value>(definition: ToolDefinition<Value>): void;
    schemas(agent?: Agent): { name: string }[];
    get(name: string, agent?: Agent): object | undefined;
    execute(call: Call): Promise<Result>;
  };
  systemPrompt: {
    section(section: { name: string; order: number; text: string; interpolate: boolean }): void;
  };
  commands: {
    register(command: {
      name: string;
      description: string;
      handler(invocation: { agent: Agent }): Promise<{ kind: "success" | "error"; text: string }>;
    }): void;
  };
  tokenMeter: { measure(session: Session): Measurement };
  dshHomePath(...segments: string[]): string;
  get<Name extends keyof OptionalServices>(name: Name): OptionalServices[Name] | undefined;
  on<Name extends keyof Events>(name: Name, listener: Events[Name], how?: { prepend: true }): void;
  effect(setUp: () => () => unknown): void;
}

export function textOf(blocks: Block[]): string {
  return blocks.map(({ type, text }) => (type === "text" ? text : `[${type}]`)).join("\n");
}
