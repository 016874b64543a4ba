"""How much one request, and the queue, may ask for."""

from lwt_engine.shared.settings import MAX_TRACED_TOKENS
from lwt_server.errors import ApiError

KEEP_ALIVE_SECONDS = 75
"""Longer than clients' pools and proxies keep a connection, so that they close it first."""
STALL_SECONDS = 30
MIN_BYTES_PER_SECOND = 16 << 10
"""Of a body or a large reply."""
MAX_BYTES_IN_FLIGHT = 256 << 20
MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 16 << 20
MAX_SCHEMA_BYTES = 128 << 10
# Past these, compiling a grammar or finding each token's mask grows faster than its text.
MAX_OBJECT_PROPERTIES = 1024
MAX_SCHEMA_PROPERTIES = 4096
MAX_PATTERN_PROPERTIES = 128
MAX_SCHEMA_BRANCHES = 1024
MAX_REQUIRED_ITEMS = 1024
MAX_MODULUS = 100_000
MAX_LITERAL_CHARACTERS = 8192
MAX_PATTERN_CHARACTERS = 32 << 10
MAX_TOOLS = 512
MAX_TOOL_SCHEMA_BYTES = 512 << 10
"""Of the parameters of all tools."""
MAX_TOOL_GRAMMAR_BYTES = 4 << 20
MAX_CHOICES = 128
DEFAULT_MAX_TOKENS = 256
MAX_PROMPT_TOKENS = 1 << 21
"""For one request, over all its prompts."""
MAX_REPLY_TOKENS = 1 << 18
"""For one request, over all its choices: `max_tokens`, plus the prompt's if it is echoed."""
MAX_LOGPROBS = 1 << 20
MAX_SESSION_TOKENS = 1 << 22
MAX_TRACED_GATES = 1 << 21
MAX_QUEUED_SEQUENCES = 2048
MAX_QUEUED_TOKENS = 4 * MAX_PROMPT_TOKENS
"""In the prompts and logit biases of all running and waiting sequences."""


def check_choices(prompts: int, copies: int) -> None:
    if prompts * copies > MAX_CHOICES:
        raise ApiError(400, f"Prompts times n must be at most {MAX_CHOICES}.", "n")


def check_prompt(tokens: int) -> None:
    _check_length(tokens, MAX_PROMPT_TOKENS, "one request's prompts", "prompt")


def max_reply_tokens(top_logprobs: int) -> int:
    return min(MAX_REPLY_TOKENS, MAX_LOGPROBS // (1 + top_logprobs))


def check_reply(tokens: int, top_logprobs: int) -> None:
    scope = "one request's max_tokens and echoes, over all choices"
    _check_length(tokens, max_reply_tokens(top_logprobs), scope, "max_tokens")


def check_session(tokens: int) -> None:
    _check_length(tokens, MAX_SESSION_TOKENS, "one conversation", "session")


def check_trace(tokens: int, gates_per_token: int) -> None:
    limit = min(MAX_TRACED_TOKENS, MAX_TRACED_GATES // max(1, gates_per_token))
    _check_length(tokens, limit, "a trace", "prompt")


def check_window(tokens: int, window: int | None, scope: str = "a prompt") -> None:
    if window is not None:
        _check_length(tokens, window, scope, "prompt")


def check_queue(sequences: int, tokens: int) -> None:
    if sequences > MAX_QUEUED_SEQUENCES or tokens > MAX_QUEUED_TOKENS:
        raise ApiError(429, "The queue is full; try again shortly.", code="rate_limit_exceeded")


def too_long(scope: str, limit: str, param: str | None = None) -> ApiError:
    """Clients search only the message: LiteLLM for these words, and LangChain for the code."""
    code = "context_length_exceeded"
    message = f"For {scope}, this model's maximum context length is {limit} ({code})."
    return ApiError(400, message, param, code)


def _check_length(tokens: int, limit: int, scope: str, param: str) -> None:
    if tokens > limit:
        raise too_long(scope, f"{limit} tokens, but this needs at least {tokens}", param)
