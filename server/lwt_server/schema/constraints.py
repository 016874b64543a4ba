"""The fields that hold a reply to a schema, a pattern or a choice: OpenAI's and vLLM's."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from lwt_server.limits import MAX_SCHEMA_BYTES
from lwt_server.schema.fields import Body, Text, expecting

ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    param: str
    rule: dict[str, Any] | str | list[str]
    """A JSON schema, a regular expression, or the texts to choose from."""


def _from_text(schema: Any) -> Any:
    is_text = isinstance(schema, str) and len(schema) <= MAX_SCHEMA_BYTES
    return json.loads(schema) if is_text else schema


SchemaOrText = Annotated[
    dict[str, Any],
    BeforeValidator(_from_text, json_schema_input_type=dict[str, Any] | str),
    expecting(f"a JSON schema, or its text of up to {MAX_SCHEMA_BYTES >> 10} KiB"),
]
Choices = Annotated[list[Text], Field(fail_fast=True)]


class PlainFormat(Body):
    type: Literal["text", "json_object"]
    # Where llama.cpp and TGI take a schema.
    llama_schema: None = Field(default=None, alias="schema", exclude=True)
    value: None = Field(default=None, exclude=True)

    @property
    def as_schema(self) -> dict[str, Any] | None:
        return ANY_OBJECT if self.type == "json_object" else None


class JsonSchema(Body):
    name: Text = "schema"
    as_schema: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonSchema

    @property
    def as_schema(self) -> dict[str, Any]:
        return self.json_schema.as_schema


class StructuredOutputs(Body):
    as_schema: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: Text = ""
    choice: Choices = Field([])
    grammar: Annotated[Literal[""], expecting("no grammar; use json, regex or choice")] = ""
    structural_tag: Annotated[Literal[""], expecting("no structural_tag")] = ""
    disable_additional_properties: Annotated[
        Literal[False], expecting("additionalProperties to be set in the schema")
    ] = False

    @property
    def rules(self) -> list[dict[str, Any] | str | list[str] | None]:
        any_object = ANY_OBJECT if self.json_object else None
        return [self.as_schema, any_object, self.regex or None, self.choice or None]
