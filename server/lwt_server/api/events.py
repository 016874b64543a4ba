"""The two kinds of server-sent events, and how each ends a stream with an error."""

import itertools
import json
from typing import Any

from lwt_server.errors import ApiError

Json = dict[str, Any]

DONE = "data: [DONE]\n\n"

# ASCII only: some clients split lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def chunk(payload: Json) -> str:
    """An event of a completion or a chat completion."""
    return f"data: {to_json(payload)}\n\n"


def chunk_error_ending(error: ApiError) -> str:
    return chunk(error.envelope()) + DONE


class ResponseEvents:
    """The named and numbered events of one response."""

    def __init__(self, response: Json | None = None) -> None:
        """A cluster's front does not know the `response`, so it cannot say that it has failed."""
        self._response, self._numbers = response, itertools.count()

    def event(self, kind: str, **fields: object) -> str:
        payload = {"type": kind, "sequence_number": next(self._numbers)} | fields
        return f"event: {kind}\n{chunk(payload)}"

    def error_ending(self, error: ApiError) -> str:
        ending = ""
        if self._response:
            failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            ending = self.event("response.failed", response=self._response | failure)
        # The flat form is the specification's, and the nested one is what makes the SDKs raise.
        flat = {"code": error.code, "message": str(error), "param": error.param}
        return ending + self.event("error", **flat, **error.envelope())
