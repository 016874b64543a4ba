"""The bodies of the tokenizer's routes."""

from typing import Annotated

from pydantic import AliasChoices, Field

from lwt_server.limits import MAX_PROMPT_TOKENS
from lwt_server.schema.fields import Body, Text


class TokenizeBody(Body):
    model: Text | None = None
    prompt: Text = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: Text | None = None
    tokens: Annotated[list[int], Field(max_length=MAX_PROMPT_TOKENS, fail_fast=True)]
