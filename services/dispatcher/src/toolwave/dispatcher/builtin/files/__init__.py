"""The built-in tools that read, search and change the files of one workspace."""

from toolwave.dispatcher.builtin.files.edit import Edit
from toolwave.dispatcher.builtin.files.glob import Glob
from toolwave.dispatcher.builtin.files.grep import Grep
from toolwave.dispatcher.builtin.files.read import Read
from toolwave.dispatcher.builtin.files.workspace import Workspace
from toolwave.dispatcher.builtin.files.write import Write

__all__ = ["Edit", "Glob", "Grep", "Read", "Workspace", "Write"]
