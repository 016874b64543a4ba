"""Errors in OpenAI's envelope. No message repeats a client's values or key."""

import signal
from collections.abc import Iterable
from typing import Any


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
        self.status, self.param, self.code, self.retry = status, param, code, retry

    def envelope(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        else:
            kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ApiError:
    name = name[:64].encode(errors="replace").decode()
    message = f"Unknown {kind} '{name}'. This route takes: {', '.join(known) or 'none'}."
    return ApiError(400, message, name, "unknown_parameter")


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
