"""How a model marks its reasoning and its calls, as told by its chat template."""

from typing import Literal, NamedTuple


class Markers(NamedTuple):
    start: str
    end: str


class CallFormat(NamedTuple):
    syntax: Literal["xml", "json", "python"]
    markers: Markers


class ReplyFormat(NamedTuple):
    reasoning: Markers | None = None
    calls: CallFormat | None = None


THINK = Markers("<think>", "</think>")
XML_CALLS = CallFormat("xml", Markers("<tool_call>", "</tool_call>"))
JSON_CALLS = CallFormat("json", XML_CALLS.markers)
PYTHON_CALLS = CallFormat("python", Markers("<|tool_call_start|>", "<|tool_call_end|>"))
BARE_CALL = CallFormat("json", Markers("", ""))
"""What a model with no format of its own is made to write, when a call is required."""


def reply_format_of(template: str) -> ReplyFormat:
    def has(*texts: str) -> bool:
        return all(text in template for text in texts)

    calls = None
    if has("tools", *PYTHON_CALLS.markers):
        calls = PYTHON_CALLS
    elif has("tools", *XML_CALLS.markers, "<function=", "<parameter="):
        calls = XML_CALLS
    elif has("tools", *JSON_CALLS.markers, '"arguments'):
        calls = JSON_CALLS
    return ReplyFormat(THINK if has(THINK.end) else None, calls)
