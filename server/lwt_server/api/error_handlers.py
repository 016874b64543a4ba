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
