"""A whole coding agent, on any backend with OpenAI's Chat API. It works in the current folder.

OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=none python agent.py MODEL "the task"
"""

import asyncio
import sys
from typing import Any

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionChunk

from toolwave.client import Budget, Dispatcher, ToolCall


def show(chunk: ChatCompletionChunk) -> None:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)


def approve(call: ToolCall) -> bool:
    return call.read_only or input(f"\nRun {call.tool} {call.arguments}? [y/N] ") == "y"


async def main(model: str, task: str) -> None:
    async with (
        Dispatcher(workspace=".", allow="write,shell") as dispatcher,
        Budget(max_cold_prefill_ms=60_000, action="compact") as budget,
    ):
        llm = budget.wrap(AsyncOpenAI(), session="example")
        messages: list[Any] = [
            {"role": "system", "content": f"You are a coding agent.\n{dispatcher.policy}"},
            {"role": "user", "content": task},
        ]
        while messages[-1]["role"] != "assistant":
            stream = await llm.chat.completions.create(
                model=model,
                messages=messages,
                tools=dispatcher.tool_schemas("openai"),
                stream=True,
                stream_options={"include_usage": True},
            )
            messages += await dispatcher.run_turn(
                stream, on_chunk=show, approve=approve, session="example"
            )
    print()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__))
