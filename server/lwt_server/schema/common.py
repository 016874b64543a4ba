"""What the bodies of all routes that generate text share."""

import json
from collections.abc import Collection, Mapping
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)

from lwt_engine.messages import Sampling
from lwt_server.errors import ApiError
from lwt_server.limits import DEFAULT_MAX_TOKENS, MAX_CHOICES
from lwt_server.schema.constraints import (
    Choices,
    Constraint,
    PlainFormat,
    SchemaFormat,
    SchemaOrText,
    StructuredOutputs,
)
from lwt_server.schema.fields import (
    MAX_SALT_CHARACTERS,
    Body,
    Count,
    Fraction,
    Limit,
    Penalty,
    Salt,
    Stop,
    Text,
    TokenKey,
    at_most,
    expecting,
)
from lwt_server.schema.foreign import check_foreign


def _as_salt(user: Any) -> str:
    """Longer than any `cache_salt`, so that no choice of a user's name can pass for one."""
    if user == "":
        return ""
    digest = sha256(json.dumps(user, sort_keys=True).encode()).hexdigest()
    return digest.ljust(MAX_SALT_CHARACTERS + 1)


EndUser = Annotated[str, BeforeValidator(_as_salt), Field(exclude=True)]


_SAMPLING = {
    "temperature", "top_k", "top_p", "min_p",
    "repetition_penalty", "presence_penalty", "frequency_penalty",
}  # fmt: skip


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    """What every route that generates text takes."""

    model: Text | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Limit = Field(
        -1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    min_tokens: Count = 0
    stop: Annotated[
        Stop | Annotated[list[Stop], Field(max_length=64, fail_fast=True)],
        expecting("a string or a list of at most 64, each of 1 to 1024 characters"),
    ] = Field([])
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
    ] = Field({})
    ignore_eos: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] = -1
    stop_token_ids: list[int] = Field([], max_length=64, fail_fast=True)
    response_format: Annotated[
        PlainFormat | SchemaFormat | None,
        expecting("a type of text, json_object, or json_schema with json_schema.schema"),
    ] = None
    guided_json: SchemaOrText | None = Field(None, exclude=True)
    guided_regex: Text = Field("", exclude=True)
    guided_choice: Choices = Field([], exclude=True)
    structured_outputs: StructuredOutputs | None = Field(None, exclude=True)
    session: Text | None = None
    store: bool = True
    cache_prompt: bool = True
    cache_salt: Salt = ""
    safety_identifier: EndUser = ""
    user: EndUser = ""

    @classmethod
    def _check_names(cls, fields: dict[str, Any], known: Collection[str]) -> None:
        check_foreign(fields, known)

    @field_validator("min_tokens")
    @classmethod
    def _within_max_tokens(cls, count: int, info: ValidationInfo) -> int:
        if 0 <= info.data.get("max_tokens", count) < count:
            raise ValueError("it exceeds max_tokens")
        return count

    @property
    def constraint(self) -> Constraint | None:
        given = self._formats + self._guides
        for other in given[1:]:
            if other.rule != given[0].rule:
                message = f"Invalid '{other.param}': a reply can follow only one constraint."
                raise ApiError(400, message, other.param)
        return given[0] if given else None

    @property
    def _formats(self) -> list[Constraint]:
        schema = self.response_format.as_schema if self.response_format else None
        return [] if schema is None else [Constraint("response_format", schema)]

    @property
    def _guides(self) -> list[Constraint]:
        rules: list[tuple[str, Any]] = [
            ("guided_json", self.guided_json),
            ("guided_regex", self.guided_regex or None),
            ("guided_choice", self.guided_choice or None),
        ]
        if self.structured_outputs:
            rules += [("structured_outputs", rule) for rule in self.structured_outputs.rules]
        return [Constraint(param, rule) for param, rule in rules if rule is not None]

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
        """Of what is asked, however it is to be sent. Stores hold it, so defaults are left out.

        A store of format 1 holds only the first half, which covers the fields that it knew.
        """
        halves = self._format_1_fields(), self._later_fields()
        return b"".join(sha256(json.dumps(h, sort_keys=True).encode()).digest() for h in halves)

    def _format_1_fields(self) -> dict[str, Any]:
        fields = self.model_dump(exclude={"stream", "stream_options"}, exclude_defaults=True)
        if self.max_tokens == DEFAULT_MAX_TOKENS:
            del fields["max_tokens"]
        return fields

    def _later_fields(self) -> dict[str, Any]:
        return dict(self._guides)

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        """`defaults` are the model's, for where the request is silent."""
        stated = {name: getattr(self, name) for name in _SAMPLING & self.model_fields_set}
        settings = {**defaults, **stated}
        if not 0 < settings.get("top_k", 0) < 2**31:
            settings["top_k"] = 0
        return Sampling(
            **settings,
            logit_bias=self.bias_by_token,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            seed=None if self.seed == -1 else self.seed,
        )
