"""The `toolwave` command."""

import atexit
import gc
import logging
import os
import sys

from toolwave.wire.errors import ToolwaveError
lazy from toolwave.cli.app import app as command
lazy from toolwave.cli.text import printable


def main() -> None:
    # gRPC's fork handlers make each shell command slow to start, and nothing here forks to stay.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.basicConfig(format="toolwave: %(message)s")
    logging.getLogger("toolwave").setLevel(logging.INFO)
    atexit.register(gc.freeze)  # Collecting the modules at exit is a seventh of a short run.

    # Typer prepares every flag of every command, which is a good part of the start-up time.
    named = [
        c
        for c in command.registered_commands
        if c.callback and [c.callback.__name__] == sys.argv[1:2]
    ]
    if named:
        command.registered_commands, command.registered_groups = named, []
    try:
        command(prog_name="toolwave")
    except ToolwaveError as error:
        print(f"error: {printable(error.message)}", file=sys.stderr)
        sys.exit(2)
