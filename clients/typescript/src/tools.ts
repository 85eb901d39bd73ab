import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import { messageOf, ToolwaveError } from "./errors.js";
import * as pb from "./generated/toolwave/v1/dispatcher.js";
import { ToolError } from "./replies.js";

/** Given to a running tool. The model and the server never see it. */
export interface CallContext<Context = unknown> {
  /** What was passed as the run's `context`. */
  readonly context: Context;
  readonly id: string;
  readonly session: string;
  /** Aborted on a time-out or a cancel. Return or throw once the tool has really stopped. */
  readonly signal: AbortSignal;
}

export interface ToolDefinition<Args, Context> {
  name: string;
  description?: string;
  /** A JSON Schema, or a schema of Zod or the like, which also types and parses the arguments. */
  schema?: (StandardSchemaV1<unknown, Args> & StandardJSONSchemaV1) | Record<string, unknown>;
  /** Resources, as templates over the arguments: `"file:{path}"`, `"db"`, `"*"`. */
  reads?: string | readonly string[];
  writes?: string | readonly string[];
  /** It changes nothing. With no `reads`, it may read anything. */
  readOnly?: boolean;
  /** It runs alone, across its session's batches. */
  exclusive?: boolean;
  maxConcurrent?: number;
  timeoutMs?: number;
  /** Text stays text, a `ToolOutput` is taken as it says, and anything else becomes JSON. */
  run: (args: Args, call: CallContext<Context>) => unknown;
}

export interface Tool<Context = unknown> {
  readonly declaration: pb.Tool;
  readonly run: (args: unknown, call: CallContext<Context>) => unknown;
}

/**
 * Declare what a tool `reads` and `writes`, and calls that do not conflict run at the same time.
 * A tool that declares nothing runs alone.
 */
export function tool<Args = Record<string, unknown>, Context = unknown>(
  definition: ToolDefinition<Args, Context>,
): Tool<Context> {
  const { schema, run } = definition;
  const standard = schema?.["~standard"] as
    (StandardSchemaV1.Props<unknown, Args> & StandardJSONSchemaV1.Props) | undefined;
  let declaration;
  try {
    const json = standard ? standard.jsonSchema.input({ target: "draft-2020-12" }) : schema;
    declaration = declare(definition, json);
  } catch (error) {
    const problem = `the tool "${definition.name}" cannot be registered: ${messageOf(error)}`;
    throw new ToolwaveError("INVALID_TOOL", problem);
  }
  if (!standard) return { declaration, run: run as Tool<Context>["run"] };
  return {
    declaration,
    async run(args, call) {
      const parsed = await standard.validate(args);
      if (!parsed.issues) return run(parsed.value, call);
      const faults = parsed.issues.map((issue) => issue.message).join("; ");
      throw new ToolError(`the arguments do not fit ${definition.name}: ${faults}`);
    },
  };
}

function declare(definition: Omit<ToolDefinition<never, never>, "schema">, schema: unknown) {
  const reads = [definition.reads ?? []].flat();
  const writes = [definition.writes ?? []].flat();
  if (definition.readOnly && writes.length) {
    throw new Error("it is readOnly and has writes; drop one of them");
  }
  const declaration = pb.Tool.create({
    ...definition,
    schemaJson: JSON.stringify(schema ?? {}),
    reads: definition.readOnly && !reads.length ? ["*"] : reads,
    writes,
  });
  pb.Tool.encode(declaration); // A number that is out of range throws here, and not on the stream.
  return declaration;
}
