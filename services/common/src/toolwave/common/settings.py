"""Every setting, with its default. A name with dashes is its flag; `TOOLWAVE_NAME` its variable."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from toolwave.wire.address import DEFAULT_ADDRESS, default_state_dir

MIN_OUTPUT_CHARS = 200

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Millis = Annotated[int, Meta(ge=1, le=2**31)]
Chars = Annotated[int, Meta(ge=MIN_OUTPUT_CHARS, le=16_000_000)]
Tokens = Annotated[int, Meta(ge=1, le=10**9)]
Permission = Literal["write", "shell", "web"]


def _about(description: str) -> Meta:
    return Meta(description=description)


class Route(Struct, frozen=True, kw_only=True):
    """A backend and its limits: a `[routes.NAME]` table, or the top level for all the others."""

    upstream: Annotated[str | None, _about("The backend's URL.")] = None
    hard_ceiling_tokens: Annotated[
        Tokens | None, _about("Trip when the context has more tokens than this.")
    ] = None
    max_ttft_ms: Annotated[
        Millis | None, _about("Trip when the last reply took longer to its first token.")
    ] = None
    max_cold_prefill_ms: Annotated[
        Millis | None, _about("Trip when reading the context with no cache would take longer.")
    ] = None
    max_turn_prefill_ms: Annotated[
        Millis | None, _about("Clip a turn's tool output to what can be read in this time.")
    ] = None
    action: Annotated[Literal["warn", "compact"], _about("On a trip: warn or compact.")] = "warn"
    retain_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=10**9)] | None,
        _about("The latest tokens, kept as they are: 16,000, or a quarter of a lower limit."),
    ] = None
    summary_tokens: Annotated[
        Tokens | None, _about("A summary's length: 800, or a twentieth of a lower limit.")
    ] = None
    summary_timeout_ms: Annotated[Millis, _about("How long a summary may take.")] = 300_000
    drop_thinking: Annotated[
        bool, _about("Drop older thinking, for backends that tie it to the history before it.")
    ] = False
    compact_early: Annotated[
        bool, _about("Compact near the limit in a long pause; a request may have to finish that.")
    ] = False

    @property
    def guarded(self) -> bool:
        return bool(self.hard_ceiling_tokens or self.max_ttft_ms or self.max_cold_prefill_ms)


class Declared(Struct, frozen=True, forbid_unknown_fields=True):
    """An `[effects.PATTERN]` table, which overrides what matching MCP tools say of themselves."""

    reads: tuple[str, ...] | None = None
    writes: tuple[str, ...] | None = None
    max_concurrent: Count | None = None
    timeout_ms: Millis | None = None


class Settings(Route, frozen=True, kw_only=True):
    routes: dict[str, Route] = {}
    effects: dict[str, Declared] = {}

    route: Annotated[str | None, _about("Which [routes.NAME] of the settings file to use.")] = None
    heartbeat_ms: Annotated[Millis, _about("Keep a silent stream alive this often.")] = 30_000
    token_timeout_ms: Annotated[
        Millis, _about("The longest gap between tokens. The first token has no limit.")
    ] = 600_000
    retry_grace_ms: Annotated[
        Millis, _about("How long a request with no token yet awaits a retry after a hang-up.")
    ] = 3000

    workspace: Annotated[Path | None, _about("The folder that the built-in tools work in.")] = None
    allow: Annotated[
        tuple[Permission, ...],
        _about("Built-in tools beyond read, grep and glob: write,shell,web."),
    ] = ()
    writable: Annotated[tuple[Path, ...], _about("More folders that the shell may write.")] = ()
    unconfined: Annotated[bool, _about("Run the shell without Landlock's confinement.")] = False
    shell_env: Annotated[tuple[str, ...], _about("More variables to pass to the shell.")] = ()
    web_allow: Annotated[
        tuple[str, ...], _about("Private hosts or ranges that web_fetch may reach.")
    ] = ()
    exclusive_tools: Annotated[
        tuple[str, ...], _about("Patterns for the tools that run alone in their session.")
    ] = ("ask_user_question", "todo_write", "*browser_*")
    mcp_config: Annotated[Path | None, _about("An mcpServers JSON file, whose tools to add.")] = (
        None
    )
    mcp_read_only: Annotated[bool, _about("Hold back MCP tools that are not read-only.")] = False
    mcp_start_timeout_ms: Annotated[Millis, _about("How long to await an MCP server.")] = 20_000
    mcp_wait_ms: Annotated[
        Millis, _about("How long `toolwave mcp` holds a call before it gives a handle.")
    ] = 50_000
    policy: Annotated[bool, _about("Offer a few lines of prompt on when to batch calls.")] = True

    agent_url: Annotated[
        str | None, _about("The backend for run_parallel. Its key is TOOLWAVE_AGENT_KEY.")
    ] = None
    agent_model: Annotated[str | None, _about("The model that its agents use.")] = None
    agent_api: Annotated[Literal["openai", "anthropic"], _about("openai or anthropic.")] = "openai"
    agent_max_requests: Annotated[
        Count | None, _about("Requests that the backend takes at once: 8 by https, else 1.")
    ] = None
    agent_max_turns: Annotated[Count, _about("The most model requests for one task.")] = 30
    agent_max_tokens: Annotated[Tokens, _about("The longest reply, for anthropic.")] = 8192

    listen: Annotated[
        str, _about("By default 127.0.0.1:7471, and 7472 for the proxy; port 0 picks one.")
    ] = DEFAULT_ADDRESS
    tls_cert: Annotated[Path | None, _about("The server's certificate chain, as PEM.")] = None
    tls_key: Annotated[Path | None, _about("Its private key.")] = None
    tls_client_ca: Annotated[
        Path | None, _about("Require a client certificate from this authority.")
    ] = None
    token_file: Annotated[
        Path | None, _about("Lines of PRINCIPAL TOKEN. It is read again when it changes.")
    ] = None
    delegates: Annotated[
        tuple[str, ...], _about("Principals that may ask the budget service for others.")
    ] = ()
    health_listen: Annotated[
        str | None, _about("Also serve gRPC health here, without TLS, for probes.")
    ] = None
    log_format: Annotated[Literal["text", "json"], _about("text or json.")] = "text"
    max_stream_age_ms: Annotated[
        Millis, _about("Ask a client to reconnect after this, so that load spreads.")
    ] = 1_800_000
    max_streams: Annotated[Count, _about("The most open streams of one principal.")] = 2000
    max_batches: Annotated[Count, _about("The most open batches of one principal.")] = 4000
    max_bytes: Annotated[
        int, Meta(ge=1), _about("The most input and output that one principal's open work holds.")
    ] = 2**29
    stall_timeout_ms: Annotated[Millis, _about("End a stream that is unread this long.")] = 60_000
    plaintext: Annotated[bool, _about("Serve off loopback although there is no TLS.")] = False
    drain_timeout_ms: Annotated[Millis, _about("How long shutdown waits for open work.")] = 25_000
    state_dir: Annotated[Path, _about("Where the token, samples and outputs are kept.")] = field(
        default_factory=default_state_dir
    )

    valkey_url: Annotated[
        str | None, _about("Keep state in this Valkey, not in SQLite: valkey://HOST:PORT.")
    ] = None
    lease_ms: Annotated[
        Annotated[int, Meta(ge=300, le=2**31)],
        _about("After this silence, a server's running request ids count as lost."),
    ] = 10_000
    budget_address: Annotated[
        str | None, _about("HOST:PORT of a budget service elsewhere, for output allowances.")
    ] = None
    telemetry_path: Annotated[Path | None, _about("A file that gets one JSON line a batch.")] = None
    output_store_bytes: Annotated[
        int, Meta(ge=1), _about("The total size of the clipped outputs that are kept.")
    ] = 2**30

    max_steps: Annotated[Count, _about("The most steps in one run_tools batch.")] = 32
    max_parallel: Annotated[Count, _about("The default for maxParallel.")] = 8
    stop_on_error: Annotated[bool, _about("The default for stopOnError.")] = True
    step_timeout_ms: Annotated[Millis, _about("The default for stepTimeoutMs.")] = 60_000
    total_timeout_ms: Annotated[Millis, _about("The default for totalTimeoutMs.")] = 180_000
    exit_code_is_error: Annotated[bool, _about("The default for exitCodeIsError.")] = True
    per_step_chars: Annotated[Chars | None, _about("The default for perStepChars.")] = None
    max_output_chars: Annotated[Chars, _about("The output allowance of run_tools.")] = 12_000

    turn_max_calls: Annotated[Count, _about("The most calls in one turn.")] = 1000
    turn_max_parallel: Annotated[Count, _about("How many of a turn's calls run at once.")] = 64
    turn_call_timeout_ms: Annotated[Millis, _about("The time limit of a turn's call.")] = 600_000
    turn_max_output_chars: Annotated[Chars, _about("The output allowance of a turn.")] = 100_000
    stop_grace_ms: Annotated[Millis, _about("How long an interrupted call has to stop.")] = 2000

    max_tasks: Annotated[Count, _about("The most tasks in one run_parallel call.")] = 8
    max_prompt_chars: Annotated[Chars, _about("The longest prompt of a task.")] = 8000
    task_timeout_ms: Annotated[Millis, _about("The time limit of a task.")] = 900_000

    max_parallel_ceiling: Annotated[Count, _about("The most slots a batch may ask for.")] = 64
    step_timeout_ms_ceiling: Annotated[
        Millis, _about("The longest time a batch may ask for one call.")
    ] = 600_000
    total_timeout_ms_ceiling: Annotated[
        Millis, _about("The longest time a batch may ask for in all.")
    ] = 3_600_000
    output_chars_ceiling: Annotated[
        Chars, _about("The most output a batch may ask for, in all or for one call.")
    ] = 8_000_000
