"""The built-in `bash` tool."""

from toolwave.dispatcher.builtin.shell.bash import Bash

__all__ = ["Bash"]
