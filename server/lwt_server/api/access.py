"""Who may call: holders of a key, or else anyone but other sites' pages."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from lwt_server.api import playground
from lwt_server.api.error_handlers import error_response
from lwt_server.errors import ApiError, StartError
from lwt_server.flags.keys import KEYLESS_OWNER, Key
from lwt_server.options import Options


@dataclass(frozen=True)
class Access:
    keys: Sequence[Key] = ()
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    @classmethod
    def of(cls, options: Options) -> "Access":
        origins = [_as_browsers_send(origin) for origin in options.allow_origin or ()]
        return cls(options.keys, [options.host, *(options.allow_host or ())], origins)

    def check_address(self, host: str, allow_unauthenticated: bool) -> None:
        if self.keys or allow_unauthenticated:
            return
        try:
            addresses = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
        except (OSError, UnicodeError) as error:
            raise StartError(f"Cannot listen on {host}: {error}") from error
        if not all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses):
            raise StartError(
                f"Other machines could reach {host}, and there is no API key. Set LWT_API_KEYS or "
                "LWT_API_KEYS_FILE, or pass --allow-unauthenticated."
            )


class Gate:
    """Refuses a request, or puts its owner in the scope's state."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._origins = app, access.origins
        self._names = {"localhost", *(_name_of(host) for host in access.hosts)}
        self._owners = [(_digest(key.secret), key.owner) for key in access.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope.setdefault("state", {})["owner"] = self._admit(scope)
            except ApiError as refusal:
                return await error_response(refusal)(scope, receive, send)
        await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if not self._owners:
            self._check_site(headers)
            return KEYLESS_OWNER
        if scope["path"] == "/health" or scope["path"] in playground.FILES:
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests have one length, and every one is compared.
        given = _digest(key.strip())
        owners = [owner for digest, owner in self._owners if hmac.compare_digest(digest, given)]
        if scheme.lower() != "bearer" or not owners:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        return owners[0]

    def _check_site(self, headers: Headers) -> None:
        """A browser on this machine can reach even a loopback port."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        # A site can point its own name at this address, but it cannot pass for an address.
        if not (_name_of(host) in self._names or _is_address(_name_of(host))):
            message = "This server does not answer to that host name; add it with --allow-host."
            raise ApiError(403, message, code="host_not_allowed")
        if origin is None or origin in self._origins or "*" in self._origins:
            return
        if origin.partition("://")[2].lower() != host.lower():
            message = "Other sites' pages may not use this server; add one with --allow-origin."
            raise ApiError(403, message, code="origin_not_allowed")


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    app = Gate(app, access)
    if not access.origins:
        return app
    everything, exposed = ["*"], ["x-request-id", "x-should-retry", "retry-after", "x-lwt-tools"]
    return CORSMiddleware(app, access.origins, everything, everything, expose_headers=exposed)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _as_browsers_send(origin: str) -> str:
    origin = origin.rstrip("/").lower()
    scheme = origin.partition(":")[0]
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))


def _name_of(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
