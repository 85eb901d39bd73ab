import { isSpanContextValid, context, trace } from "@opentelemetry/api";

/** The caller's place in a trace, if it uses OpenTelemetry. */
export function currentTraceparent(): string {
  const span = trace.getSpanContext(context.active());
  if (!span || !isSpanContextValid(span)) return "";
  return `00-${span.traceId}-${span.spanId}-${span.traceFlags.toString(16).padStart(2, "0")}`;
}
