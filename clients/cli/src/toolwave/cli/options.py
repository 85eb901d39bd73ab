"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Server = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Use a running `toolwave serve`.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for a program to read.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Read settings from this TOML file.")
]
