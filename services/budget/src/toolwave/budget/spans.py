"""A model call as a `chat` span, and as metrics."""

from toolwave.budget.records import Turn
lazy from toolwave.common.recorder import Recorder


def record_chat(
    recorder: Recorder,
    labels: dict[str, str],
    session: str,
    turn: Turn,
    end_s: float,
    parent: str,
) -> None:
    reading = turn.reading
    start_s = end_s - reading.total_ms / 1000
    ttft_s, prefill_s = (ms and ms / 1000 for ms in (reading.ttft_ms, reading.prefill_ms))
    labels = labels | {"gen_ai.operation.name": "chat", "gen_ai.response.model": reading.model}
    attributes = labels | {
        "gen_ai.conversation.id": session,
        "gen_ai.usage.input_tokens": reading.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": reading.cached_tokens,
        "gen_ai.usage.output_tokens": reading.output_tokens,
        "gen_ai.server.time_to_first_token": ttft_s,
        "gen_ai.latency.time_in_model_prefill": prefill_s,
        "toolwave.cache": turn.cache,
        "toolwave.cache.cause": turn.cause,
    }
    name = f"chat {labels['gen_ai.request.model']}".strip()
    chat = recorder.span(name, parent, start_s, end_s, attributes, error=reading.error, client=True)
    if wait_s := ttft_s or prefill_s:
        first_s = min(start_s + wait_s, end_s)
        read_s = min(start_s + (prefill_s or wait_s), first_s)
        recorder.span(f"prefill ({turn.cache})", chat, start_s, read_s, {})
        recorder.span("generate", chat, read_s, end_s, {})

    failure = {"error.type": reading.error}
    recorder.measure("gen_ai.client.operation.duration", end_s - start_s, labels | failure)
    for metric, seconds in [
        ("gen_ai.server.time_to_first_token", ttft_s),
        ("toolwave.prefill.duration", prefill_s),
    ]:
        if seconds is not None:
            recorder.measure(metric, seconds, labels | {"toolwave.cache": turn.cache})
    for kind, count in [("input", reading.input_tokens), ("output", reading.output_tokens)]:
        if count is not None:
            typed = labels | {"gen_ai.token.type": kind}
            recorder.measure("gen_ai.client.token.usage", count, typed, "{token}")
