"""How much one request, and the queue, may ask for."""

from lwt_server.errors import ApiError

MOST_BODY_BYTES = 16 << 20
MOST_SCHEMA_BYTES = 128 << 10
MOST_CHOICES = 128
MOST_PROMPT_TOKENS = 1 << 21
"""For one request, over all its prompts."""
MOST_REPLY_TOKENS = 1 << 18
"""For one request, over all its choices: `max_tokens`, plus the prompt's if it is echoed."""
MOST_LOGPROBS = 1 << 20
MOST_SESSION_TOKENS = 1 << 22
MOST_TRACED_TOKENS = 8192
MOST_TRACED_GATES = 1 << 21
MOST_QUEUED_SEQUENCES = 2048
MOST_QUEUED_TOKENS = 4 * MOST_PROMPT_TOKENS
"""In the prompts and logit biases of all running and waiting sequences."""


def check_choices(prompts: int, copies: int) -> None:
    if prompts * copies > MOST_CHOICES:
        raise ApiError(400, f"Prompts times n must be at most {MOST_CHOICES}.", "n")


def check_prompt(tokens: int) -> None:
    _check_length(tokens, MOST_PROMPT_TOKENS, "one request's prompts", "prompt")


def check_reply(tokens: int, top_logprobs: int) -> None:
    scope = "one request's max_tokens and echoes, over all choices"
    _check_length(
        tokens, min(MOST_REPLY_TOKENS, MOST_LOGPROBS // (1 + top_logprobs)), scope, "max_tokens"
    )


def check_session(tokens: int) -> None:
    _check_length(tokens, MOST_SESSION_TOKENS, "one conversation", "session")


def check_trace(tokens: int, gates_a_token: int) -> None:
    most = min(MOST_TRACED_TOKENS, MOST_TRACED_GATES // max(1, gates_a_token))
    _check_length(tokens, most, "a trace", "prompt")


def check_window(tokens: int, window: int | None, scope: str = "a prompt") -> None:
    if window is not None:
        _check_length(tokens, window, scope, "prompt")


def check_queue(sequences: int, tokens: int) -> None:
    if sequences > MOST_QUEUED_SEQUENCES or tokens > MOST_QUEUED_TOKENS:
        raise ApiError(429, "The queue is full; try again shortly.", code="rate_limit_exceeded")


def too_long(scope: str, limit: str, param: str | None = None) -> ApiError:
    """Clients search only the message: LiteLLM for these words, and LangChain for the code."""
    code = "context_length_exceeded"
    message = f"For {scope}, this model's maximum context length is {limit} ({code})."
    return ApiError(400, message, param, code)


def _check_length(tokens: int, most: int, scope: str, param: str) -> None:
    if tokens > most:
        raise too_long(scope, f"{most} tokens, but this needs at least {tokens}", param)
