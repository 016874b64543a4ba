"""The body of a trace."""

from typing import Annotated

from pydantic import AliasChoices, Field

from lwt_server.schema.fields import StrictBody, Text, expecting


class TraceBody(StrictBody):
    model: Text | None = None
    prompt: Annotated[
        Text | Annotated[list[int], Field(fail_fast=True)], expecting("text or a list of token ids")
    ] = Field(validation_alias=AliasChoices("prompt", "text"))
