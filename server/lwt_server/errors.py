"""Errors in OpenAI's envelope. No message repeats a client's text or key."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException


class StartError(Exception):
    """The server cannot start."""

    @classmethod
    def needs_cluster_extra(cls, flag: str, error: ImportError) -> "StartError":
        return cls(f"{flag} needs the cluster extra ({error}). Run: pip install '.[cluster]'")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        retry: bool = False,
    ) -> None:
        """`retry` is for a 409, which the SDKs would otherwise always repeat."""
        super().__init__(message)
        self.status, self.param, self.code, self._retry = status, param, code, retry

    def envelope(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        else:
            kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        if self.status == 409:
            headers = {"x-should-retry": "true" if self._retry else "false"}
        elif self.status == 401:
            headers = {"WWW-Authenticate": "Bearer"}
        elif self.status in (429, 503):
            headers = {"Retry-After": "2"}
        return JSONResponse(self.envelope(), self.status, headers)


def install_handlers(app: FastAPI) -> None:
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(_: Request, error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            return error.response()
        case RequestValidationError():
            return _explain(error.errors()[0]).response()
        case HTTPException(__cause__=UnicodeError()):
            return ApiError(400, "The body is not valid UTF-8.").response()
        case HTTPException():
            return ApiError(error.status_code, error.detail).response(error.headers)
    return ApiError(500, "The server failed; its log has the cause.").response()


def _explain(fault: Mapping[str, Any]) -> ApiError:
    _, *place = fault["loc"]
    if fault["type"] == "json_invalid":
        cause = f"{fault['ctx']['error']} (character {place[0]})"
        return ApiError(400, f"The body is not valid JSON: {cause}.")
    if not place:
        return ApiError(400, "The body must be a JSON object.")
    cause = fault["msg"].removeprefix("Value error, ")
    return ApiError(400, f"Invalid '{place[0]}': {cause}.", param=place[0])
