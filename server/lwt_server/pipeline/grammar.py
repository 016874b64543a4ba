"""JSON schemas as llguidance grammars. The engine compiles them."""

import json
from typing import Any

from llguidance import LLMatcher

from lwt_engine.errors import RequestError
from lwt_server.errors import ApiError
from lwt_server.limits import MAX_SCHEMA_BYTES

# Free white space is where a small model gets stuck, and a lenient grammar would not enforce all.
_OPTIONS: Any = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "coerce_one_of": False,
    "lenient": False,
}


def grammar_for(schema: dict[str, Any], param: str) -> str:
    try:
        text = json.dumps(schema, allow_nan=False, separators=(",", ":"))
        if len(text) > MAX_SCHEMA_BYTES:
            raise RequestError(f"The schema exceeds {MAX_SCHEMA_BYTES >> 10} KiB.")
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=_OPTIONS)
    except (RequestError, ValueError, RecursionError) as error:
        raise ApiError(400, f"Invalid '{param}': {error}", param) from None
    return grammar
