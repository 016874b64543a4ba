"""The fields that offer tools. Chat completions nest a function's fields, and responses do not."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from lwt_server.limits import MAX_TOOLS
from lwt_server.schema.fields import expecting

# No syntax of a call has to escape these.
_NAME = re.compile(r"[\w.:/-]{1,128}")


def _is_sound(value: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise ValueError("it holds a lone surrogate or NaN, or is nested too deeply") from None
    return value


# Not a model, since a template shows the keys in the order that they came in.
JsonObject = Annotated[dict[str, Any], AfterValidator(_is_sound)]


def function_of(tool: dict[str, Any]) -> Any:
    """Of a tool or a choice of one. None if it is of another type, such as a web search."""
    if tool.get("type", "function") != "function":
        return None
    return tool.get("function") or {key: value for key, value in tool.items() if key != "type"}


def _name_in(function: Any) -> str:
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError("a function needs a name of 1 to 128 letters, digits or any of _.:/-")
    return name


def _are_functions(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    functions = [function for function in map(function_of, tools) if function is not None]
    if len(set(map(_name_in, functions))) < len(functions):
        raise ValueError("two functions have the same name")
    if not all(isinstance(function.get("parameters") or {}, dict) for function in functions):
        raise ValueError("a function's parameters are not a JSON schema")
    return tools


def _names_a_function(choice: dict[str, Any]) -> dict[str, Any]:
    _name_in(function_of(choice))
    return choice


Tools = Annotated[
    list[JsonObject], Field(max_length=MAX_TOOLS, fail_fast=True), AfterValidator(_are_functions)
]
ToolChoice = Annotated[
    Literal["auto", "none", "required"] | Annotated[JsonObject, AfterValidator(_names_a_function)],
    expecting("auto, none, required, or a function with its name"),
]
