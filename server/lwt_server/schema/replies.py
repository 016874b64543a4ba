"""The shapes of replies, for OpenAPI. Routes build plain dicts, and tests hold them to these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from lwt_engine.messages import FinishReason


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetails


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason


class Completion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class Function(TypedDict):
    name: str
    arguments: str


class ChatCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatCall]]


class ChatChoice(TypedDict):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | Literal["tool_calls"]


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    role: Literal["assistant"]
    status: Literal["completed", "incomplete"]
    content: list[OutputText]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    status: Literal["completed", "incomplete"]
    summary: list[Any]
    content: list[ReasoningText]


class OutputCall(Function):
    type: Literal["function_call"]
    id: str
    status: Literal["completed"]
    call_id: str


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[OutputReasoning | OutputMessage | OutputCall]
    error: None
    incomplete_details: dict[Literal["reason"], str] | None
    instructions: str | None
    previous_response_id: str | None
    metadata: dict[str, str]
    temperature: float
    top_p: float
    max_output_tokens: int
    store: bool
    text: dict[str, Any]
    tools: list[Any]
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any]
    parallel_tool_calls: bool
    truncation: Literal["disabled"]
    usage: ResponseUsage


class Session(TypedDict):
    id: str
    object: Literal["session"]
    model: str
    created_at: int
    updated_at: int
    turns: int
    tokens: int


class SessionText(TypedDict):
    object: Literal["session.text"]
    text: str
    skipped_tokens: int


class Page(TypedDict):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class SessionPage(Page):
    data: list[Session]


class ItemPage(Page):
    data: list[dict[str, Any]]


class Deleted(TypedDict):
    id: str
    object: Literal["session", "response"]
    deleted: Literal[True]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int | None
    context_length: int | None


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    eos_token: str
    bos_token: str
    pad_token: str | None
    chat_template: str | None


class TracedToken(TypedDict):
    id: int
    text: str
    logprob: float | None
    half_lives: list[list[float]]
    experts: list[list[int]]
    expert_weights: list[list[float]]


class Trace(TypedDict):
    object: Literal["trace"]
    model: str
    lacks: list[str]
    """Of `gates` and `experts`, those that the model does not have."""
    gated_layers: list[int]
    """The layer of each row of half-lives."""
    half_lives: list[float]
    layer_half_lives: list[list[float]]
    expert_use: list[list[int]]
    tokens: list[TracedToken]


class Health(TypedDict):
    status: Literal["loading", "ok", "degraded", "restarting", "draining", "stopping"]
    store: Literal["ok", "full", "unavailable"] | None
    device: str | None
    path: str | None
    fallbacks: dict[str, str]
    slots: dict[str, int] | None
    running: int
    waiting: int
    snapshot_bytes: dict[str, int | None]
    replicas: NotRequired[int]
