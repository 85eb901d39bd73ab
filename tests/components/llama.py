"""A real llama-server with SmolLM2-135M-Instruct, under the model name "smollm2"."""

from contextlib import ExitStack
from pathlib import Path

from tests.components import HOST, free_ports, installed, running


class Llama:
    def __init__(self, folder: Path, context_tokens=8192):
        self._folder = Path(folder)
        self._context_tokens = context_tokens
        self._stack = ExitStack()

    @property
    def log(self) -> str:
        # The log may quote a token that is only part of a character.
        return self._log.read_text(errors="replace")

    def __enter__(self):
        [port] = free_ports(1)
        self.url = f"http://{HOST}:{port}"
        self._log = self._folder / f"llama-{port}.log"
        command = [
            installed("bin/llama-server"),
            *("--model", installed("smollm2.gguf"), "--alias", "smollm2"),
            *("--host", HOST, "--port", port, "--ctx-size", self._context_tokens),
            # With one slot and no second cache, only the previous request can make a turn warm.
            *("--parallel", 1, "--cache-ram", 0),
            # Its threads spin while they wait for each other, which is slow on shared cores.
            *("--threads", 1),
            # The model's own template has no tool calls.
            *("--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja")),
        ]
        self._stack.enter_context(running(command, log=self._log, health_url=f"{self.url}/health"))
        return self

    def __exit__(self, *_):
        self._stack.close()
