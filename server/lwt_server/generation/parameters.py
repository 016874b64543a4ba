"""What a function's schema says of each argument, for the syntaxes that are not JSON."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_KINDS = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_NARROWING = {"pattern", "format", "minLength", "maxLength", "allOf"}


class Value(NamedTuple):
    """The values that one parameter can take."""

    is_free_text: bool
    """Whether any string will do."""
    texts: tuple[str, ...]
    """The strings that an `enum` or a `const` lists."""
    constants: tuple[str, ...]
    """Those of `PYTHON_CONSTANTS`."""
    kinds: frozenset[str]
    """Its JSON types. An integer is a number."""


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


def arguments_schema(function: dict[str, Any]) -> Schema:
    """An object. Unless it says otherwise, it has only the properties that it lists."""
    root = function.get("parameters") or {"properties": {}}
    schema = {key: value for key, value in root.items() if key != "$ref"}
    schema = _target(root.get("$ref"), root) | schema | {"type": "object"}
    is_closed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf"}
    return {"additionalProperties": False} | schema if is_closed else schema


def properties_of(schema: Schema) -> dict[str, Any]:
    """A name that is required but not described can have any value."""
    properties, required = schema.get("properties"), required_in(schema)
    described = properties if isinstance(properties, dict) else {}
    return described | {name: {} for name in required if name not in described}


def required_in(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def value_of(schema: Any, root: Schema) -> Value:
    is_free_text, listed, kinds = False, [], set()
    for branch in _branches(schema, root):
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        if isinstance(values, list):
            listed += values
            kinds |= set(map(kind_of, values))
            continue
        types = branch.get("type", list(_KINDS.values()))
        names = set(map(str, types if isinstance(types, list) else [types]))
        is_free_text |= "string" in names and _NARROWING.isdisjoint(branch)
        listed += [True, False] if "boolean" in names else []
        listed += [None] if "null" in names else []
        kinds |= {"number" if name == "integer" else name for name in names}
    spelled = {json.dumps(value) for value in listed}
    return Value(
        is_free_text,
        tuple(value for value in listed if isinstance(value, str)),
        tuple(name for name, in_json in PYTHON_CONSTANTS.items() if in_json in spelled),
        frozenset(kinds),
    )


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The alternatives, each with the keywords of the schemas around it."""
    pending, followed = [schema], set()
    while pending:
        branch = pending.pop()
        if not isinstance(branch, dict):
            yield {}
            continue
        rest = dict(branch)
        if isinstance(reference := rest.pop("$ref", None), str):
            if reference not in followed:
                followed.add(reference)
                pending.append(_target(reference, root) | rest)
        elif isinstance(choices := rest.pop("anyOf", None) or rest.pop("oneOf", None), list):
            pending += [rest | choice for choice in choices if isinstance(choice, dict)]
        else:
            yield branch


def _target(reference: Any, root: Schema) -> Schema:
    target: Any = root if isinstance(reference, str) else None
    for step in unquote(str(reference)).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}
