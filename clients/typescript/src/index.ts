/// <reference lib="esnext.disposable" preserve="true" />

export type { Tls } from "./access.js";
export { Budget } from "./budget.js";
export { Dispatcher, type DispatcherOptions, type SchemaFormat } from "./dispatcher.js";
export { type Reason, ToolwaveError } from "./errors.js";
export type { FetchOptions } from "./fetch-tap.js";
export type {
  Check,
  CheckBudgetResponse,
  CompactResponse,
  GetReportResponse,
  Measurement,
  ModelRequest,
  RawReply,
  RecordRequestRequest,
  RecordRequestResponse,
  Standing,
} from "./generated/toolwave/v1/budget.js";
export type { Image, ListToolsResponse, PlannedCall } from "./generated/toolwave/v1/dispatcher.js";
export { LocalServer, type LocalServerOptions } from "./local-server.js";
export { ToolError, ToolOutput } from "./replies.js";
export type {
  Approve,
  BatchOptions,
  Input,
  RunOptions,
  Step,
  Steps,
  Task,
  Tasks,
  ToolCall,
} from "./requests.js";
export type {
  BatchResult,
  CallResult,
  Progress,
  Status,
  StepResult,
  StepsResult,
} from "./results.js";
export * as describe from "./standing.js";
export type { ConnectOptions } from "./target.js";
export { type CallContext, type Tool, tool, type ToolDefinition } from "./tools.js";
