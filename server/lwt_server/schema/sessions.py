"""The bodies of the routes that generate nothing."""

from typing import Annotated

from pydantic import Field

from lwt_server.schema.fields import Salt, StrictBody, Text, expecting

SessionId = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,127}$"),
    expecting("up to 128 letters, digits and _ . : @ -, beginning with a letter, digit or _"),
]


class ForkBody(StrictBody):
    id: SessionId | None = None


class SessionBody(ForkBody):
    model: Text | None = None
    cache_salt: Salt = ""
