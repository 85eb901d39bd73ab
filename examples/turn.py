"""Runs one model turn on tools of your own. The reply is written out here, so it needs no model."""

import asyncio
import json
from typing import Any

from toolwave.client import Context, Dispatcher, ToolError, tool

Accounts = dict[str, int]


@tool(reads="account:{name}")
async def balance(ctx: Context[Accounts], name: str) -> int:
    """Look up an account's balance."""
    await asyncio.sleep(0.3)
    return ctx.value[name]


@tool(writes="account:{name}")
async def withdraw(ctx: Context[Accounts], name: str, amount: int) -> str:
    """Take money out of an account."""
    await asyncio.sleep(0.3)
    if amount > ctx.value[name]:
        raise ToolError(f"{name} has only {ctx.value[name]}")
    ctx.value[name] -= amount
    return "done"


def reply(*calls: tuple[str, dict[str, Any]]) -> dict[str, Any]:
    tool_calls = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": tool_calls}


async def main() -> None:
    turn = reply(
        ("withdraw", {"name": "rent", "amount": 500}),  # Fails.
        ("withdraw", {"name": "food", "amount": 20}),  # Another account, so it runs at once.
        ("withdraw", {"name": "rent", "amount": 5}),  # Skipped: it builds on the failed one.
        ("balance", {"name": "food"}),  # Waits for the second, and sees it.
    )
    async with Dispatcher(tools=[balance, withdraw]) as dispatcher:
        messages = await dispatcher.run_turn(turn, context={"rent": 100, "food": 100})
    for message in messages[1:]:
        print(message["tool_call_id"], message["content"])


asyncio.run(main())
