"""`toolwave serve`: the services on a socket, until a signal comes."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
from functools import partial

from toolwave.budget.service import BudgetService
from toolwave.budget.servicer import BudgetServicer
from toolwave.common.auth import Auth
from toolwave.common.listening import on_signals
from toolwave.common.logs import format_logs
from toolwave.common.serving import Servicer, serving
from toolwave.common.settings import Settings
from toolwave.dispatcher.service import DispatcherService
from toolwave.dispatcher.servicer import DispatcherServicer
from toolwave.local.budget import budget_link
from toolwave.wire.address import Address

log = logging.getLogger("toolwave")


def dispatcher_service(settings: Settings) -> DispatcherService:
    if settings.budget_address:
        Address.parse(settings.budget_address)
    return DispatcherService(settings, partial(budget_link, settings), serving=True)


async def serve(settings: Settings, only: str | None, with_stdin: bool = False) -> None:
    """A first SIGTERM or SIGINT lets open batches finish; a second cancels them."""
    format_logs(settings)
    auth = Auth(settings)
    servicers: list[Servicer] = []
    offers = []
    dispatcher = None
    async with contextlib.AsyncExitStack() as stack:
        if only != "dispatcher":
            budget = BudgetService(settings)
            stack.push_async_callback(budget.close)
            servicers.append(BudgetServicer(budget, auth, settings))
            offers.append("the budget service")
        if only != "budget":
            dispatcher = dispatcher_service(settings)
            await dispatcher.start()
            servicers.append(DispatcherServicer(dispatcher, auth))
            offers.append(f"the tools {', '.join(dispatcher.own_toolbox.entries)}")
        stopping = on_signals(lambda: dispatcher.runner.cancel_all() if dispatcher else None)
        if with_stdin:
            asyncio.get_running_loop().add_reader(0, _stop_at_end_of_input, stopping)
        address = await stack.enter_async_context(serving(settings, auth, servicers))
        gc.freeze()  # What is loaded by now stays, and need not be searched for cycles.
        # Each gRPC event must win the interpreter back from the thread that builds spans.
        sys.setswitchinterval(0.0002)
        log.info("listening on %s with %s", address, " and ".join(offers))
        await stopping.wait()
        log.info("finishing the open batches; signal again to cancel them")
    log.info("stopped")


def _stop_at_end_of_input(stopping: asyncio.Event) -> None:
    if not os.read(0, 4096):
        asyncio.get_running_loop().remove_reader(0)
        stopping.set()
