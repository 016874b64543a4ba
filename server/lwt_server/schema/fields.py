"""What the bodies of requests are made of. Null means absent."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from lwt_server.errors import unknown_name

Item = TypeVar("Item")

MAX_SALT_CHARACTERS = 1024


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
Limit = Annotated[int, Field(ge=-1, lt=2**31)]
"""Of a reply's tokens. -1 asks for the default."""
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Salt = Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)]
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
        known = _names_in(cls)
        fields = {
            key: value for key, value in fields.items() if value is not None or known.get(key)
        }
        cls._check_names(fields, known)
        return fields

    @classmethod
    def _check_names(cls, fields: dict[str, Any], known: Collection[str]) -> None:
        """May raise an `ApiError` for a field that would otherwise be ignored."""


class StrictBody(Body):
    """For this server's own routes."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def _check_names(cls, fields: dict[str, Any], known: Collection[str]) -> None:
        for name in fields:
            if name not in known:
                raise unknown_name("field", name, known)


@cache
def _names_in(body: type[Body]) -> dict[str, bool]:
    """The names that it reads, and whether each is of a required field."""
    names = {}
    for name, field in body.model_fields.items():
        alias = field.validation_alias or name
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            names[str(choice)] = field.is_required() and choice == name
    return names
