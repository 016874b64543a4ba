"""The bodies of the routes that generate nothing."""

from typing import Annotated

from pydantic import AliasChoices, Field

from lwt_server.limits import MOST_PROMPT_TOKENS
from lwt_server.schema.common import Body, Salt, Text, expecting

SessionId = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,127}$"),
    expecting("up to 128 letters, digits and _ . : @ -, beginning with a letter, digit or _"),
]


class ForkBody(Body):
    id: SessionId | None = None


class SessionBody(ForkBody):
    model: Text | None = None
    cache_salt: Salt = ""


class TokenizeBody(Body):
    model: Text | None = None
    prompt: Text = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True


class TraceBody(Body):
    model: Text | None = None
    prompt: Annotated[
        Text | Annotated[list[int], Field(fail_fast=True)], expecting("text or a list of token ids")
    ] = Field(validation_alias=AliasChoices("prompt", "text"))


class DetokenizeBody(Body):
    model: Text | None = None
    tokens: Annotated[list[int], Field(max_length=MOST_PROMPT_TOKENS, fail_fast=True)]
