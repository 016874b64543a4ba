"""How a request reaches its route: within the budget, and with only the fields that are read."""

import contextlib
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lwt_server.api.error_handlers import explain
from lwt_server.api.in_flight import Transfer
from lwt_server.errors import ApiError, unknown_name
from lwt_server.limits import MAX_BODY_BYTES
from lwt_server.offload import current_owner, offload_holding_gil

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

BODY_REFUSAL = "body_refusal"
"""In the scope's state, from a cluster's front that sent no body: the `ApiError`'s arguments."""


class JsonRoute(APIRoute):
    """Reads the body as JSON whatever it is labelled: `curl -d` calls it a form."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        current_owner.set(state["owner"])
        state["transfer"] = transfer = Transfer(state["owner"], scope, send)
        # A replica's replies go to the front, which is what waits for the client.
        is_relayed = "affinity" in state
        try:
            with contextlib.suppress(ClientDisconnect):
                await super().handle(scope, receive, send if is_relayed else transfer.send)
        finally:
            state.pop("transfer").release()

    def get_route_handler(self) -> Handler:
        handler = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            response = await handler(_Parsed(request, await self._read(request)))
            transfer_of(request).release()
            return response

        return parse_and_handle if self.body_field else handler

    async def _read(self, request: Request) -> Any:
        data = await read_body(request, MAX_BODY_BYTES)
        request.state.body_bytes = len(data)
        return await offload_holding_gil(lambda: self._parse(data), len(data)) if data else None

    def _parse(self, data: bytes) -> Any:
        """JSON can take twenty times its size as objects, so none but the body's outlive this."""
        assert self.body_field
        try:
            body, faults = self.body_field.validate(json.loads(data), loc=("body",))
        except json.JSONDecodeError as error:
            cause = f"{error.msg} (character {error.pos})"
            raise ApiError(400, f"The body is not valid JSON: {cause}.") from None
        except UnicodeError:
            raise ApiError(400, "The body is not valid UTF-8.") from None
        except (RecursionError, ValueError):
            raise ApiError(400, "The body nests too deeply, or has too long a number.") from None
        if faults:
            raise explain(faults[0])
        return body


class StrictRoute(JsonRoute):
    """For this server's own routes, where no client sends what is meant for another server."""

    def get_route_handler(self) -> Handler:
        handler = super().get_route_handler()
        parameters = get_flat_params(self.dependant)
        known = [field.alias for field in parameters if isinstance(field.field_info, Query)]

        async def check_and_handle(request: Request) -> Response:
            for name in request.query_params:
                if name not in known:
                    raise unknown_name("query parameter", name, known)
            return await handler(request)

        return check_and_handle


class _Parsed(Request):
    """Gives FastAPI a body that is checked already. It would keep the bytes and all their JSON."""

    def __init__(self, request: Request, body: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._unread = [body]

    async def body(self) -> bytes:
        return b"" if self._unread[0] is None else b"{}"

    async def json(self) -> Any:
        return self._unread.pop()


def transfer_of(request: Request) -> Transfer:
    transfer: Transfer = request.state.transfer
    return transfer


async def read_body(request: Request, max_bytes: int) -> bytes:
    if refusal := request.scope["state"].get(BODY_REFUSAL):
        raise ApiError(*refusal)
    return await transfer_of(request).read_body(request.receive, max_bytes)
