"""Answers every failure in OpenAI's error envelope."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lwt_server.errors import ApiError


def install_handlers(app: FastAPI) -> None:
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    if error.status == 409:
        headers = {"x-should-retry": "true" if error.retry else "false"}
    elif error.status == 401:
        headers = {"WWW-Authenticate": "Bearer"}
    elif error.status in (429, 503):
        headers = {"Retry-After": "2"}
    return JSONResponse(error.envelope(), error.status, headers)


async def _handle(_: Request, error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            # They would keep the body for as long as the client takes to read this.
            error.__traceback__ = error.__context__ = None
            return error_response(error)
        case RequestValidationError():
            return error_response(explain(error.errors()[0]))
        case HTTPException():
            return error_response(ApiError(error.status_code, error.detail), error.headers)
    return error_response(ApiError(500, "The server failed; its log has the cause."))


def explain(fault: Mapping[str, Any]) -> ApiError:
    _, *place = fault["loc"]
    if not place:
        return ApiError(400, "The body must be a JSON object.")
    cause = fault["msg"].removeprefix("Value error, ")
    return ApiError(400, f"Invalid '{place[0]}': {cause}.", param=place[0])
