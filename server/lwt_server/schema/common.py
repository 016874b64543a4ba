"""What the bodies of requests share. Null means absent."""

import json
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from lwt_engine.messages import Sampling
from lwt_server.limits import MAX_CHOICES

Item = TypeVar("Item")


def expecting(expected: str) -> WrapValidator:
    """One sentence in place of a union's error for each of its arms."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            if any(fault["type"] == "string_unicode" for fault in error.errors()):
                raise ValueError("the text holds a lone surrogate") from None
            raise ValueError(f"expected {expected}") from None

    return WrapValidator(validate)


def at_most(count: int) -> BeforeValidator:
    """pydantic checks a map's length only after it has made an error for each wrong entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > count:
            raise ValueError(f"it has more than {count} entries")
        return value

    return BeforeValidator(check)


# A constraint makes pydantic read the string, which refuses lone surrogates.
Text = Annotated[str, Field(min_length=0)]
Several = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Salt = Annotated[str, Field(max_length=1024)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,18}$")]


def _admit_nulls(schema: dict[str, Any]) -> None:
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()):
            notes = {key: field.pop(key) for key in ("title", "default") if key in field}
            schema["properties"][name] = notes | {"anyOf": [field, {"type": "null"}]}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, json_schema_extra=_admit_nulls)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        return {key: value for key, value in fields.items() if value is not None or key in required}


class StreamOptions(Body):
    include_usage: bool = False


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    @property
    def as_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.type == "json_object" else None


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


class GenerationBody(Body):
    """What every route that generates text takes."""

    model: Text | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count = 256
    min_tokens: Count = 0
    stop: Annotated[
        Stop | Annotated[list[Stop], Field(max_length=64, fail_fast=True)],
        expecting("a string or a list of at most 64, each of 1 to 1024 characters"),
    ] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] = 0
    top_p: Fraction = 1
    min_p: Fraction = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=4096, json_schema_extra={"additionalProperties": False}),
        at_most(4096),
        expecting("a map from at most 4096 token ids to numbers between -100 and 100"),
    ] = {}
    ignore_eos: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] = -1
    stop_token_ids: Annotated[list[int], Field(max_length=64, fail_fast=True)] = []
    response_format: Annotated[
        PlainFormat | SchemaFormat | None,
        expecting("a type of text, json_object, or json_schema with json_schema.schema"),
    ] = None
    session: Text | None = None
    store: bool = True
    cache_prompt: bool = True
    cache_salt: Salt = ""
    safety_identifier: Salt = ""
    user: Salt = ""

    @field_validator("min_tokens")
    @classmethod
    def _within_max_tokens(cls, count: int, info: ValidationInfo) -> int:
        if count > info.data.get("max_tokens", count):
            raise ValueError("it exceeds max_tokens")
        return count

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return self.response_format.as_schema if self.response_format else None

    @property
    def stateless_salt(self) -> str:
        """Or `cached_tokens` would let an app's users guess each other's prompts."""
        return self.cache_salt or self.safety_identifier or self.user

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @cached_property
    def bias_by_token(self) -> dict[int, float]:
        return {int(token): bias for token, bias in self.logit_bias.items()}

    def digest(self) -> bytes:
        """Of what is asked, however it is to be sent. Stores hold it, so defaults are left out."""
        fields = self.model_dump(
            exclude={"stream", "stream_options", "safety_identifier", "user"}, exclude_defaults=True
        )
        return sha256(json.dumps(fields, sort_keys=True).encode()).digest()

    def sampling(self, temperature: float = 1, repetition_penalty: float = 1) -> Sampling:
        """The arguments are defaults, for where the request is silent."""
        if self.temperature is not None:
            temperature = self.temperature
        if self.repetition_penalty is not None:
            repetition_penalty = self.repetition_penalty
        return Sampling(
            temperature=temperature,
            top_k=self.top_k if 0 < self.top_k < 2**31 else 0,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.bias_by_token,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            seed=None if self.seed == -1 else self.seed,
        )
