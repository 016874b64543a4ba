"""The choices that names and shapes leave open, and the file in which a user states them."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.base import Positive, Size
from lwt_engine.shared.configs.lwt import HeadNorm, QkMap, RouterSoftmax
from lwt_engine.shared.files import read_text
from lwt_server.importing.roles import RULES, RoleGuess

# The likeliest value of each comes first. Choices that change a matrix come before those that
# do not, so that a search in this order seldom packs one again.
LAYOUT_CHOICES = {
    "expert_storage": ("out_in", "in_out"),
    "mixer_storage": ("out_in", "in_out"),
    "outer_axis": ("bank", "head"),
    "qkv_order": ("whole", "by_head"),
}
WIRING_CHOICES = {
    "gate_sign": ("sigmoid", "exp_softplus"),
    "q_scale": ("1/sqrt_k", "1"),
    "sum_scale": ("1", "1/banks"),
    "qk_map": ("none", "silu", "elu+1", "l2"),
    "head_norm": ("none", "each_bank", "after_sum"),
    "router_softmax": ("chosen", "all"),
}
CHOICES = LAYOUT_CHOICES | WIRING_CHOICES
EXPERT_MATRICES = "router", "premix", "up", "down"
MIXER_MATRICES = "q", "k", "v", "qkv", "gate", "out"

SearchSpace = dict[str, tuple[Any, ...]]
"""The values that each field of a candidate may take, the likeliest first."""


class Candidate(NamedTuple):
    assignment: int
    """An index into `RoleGuess.assignments`."""
    expert_storage: str
    mixer_storage: str
    outer_axis: str
    qkv_order: str
    gate_sign: str
    q_scale: str
    sum_scale: str
    qk_map: QkMap
    head_norm: HeadNorm
    router_softmax: RouterSoftmax
    ablated: str = ""
    """A role whose weights are zeroed, to see what the model loses by it."""


class Overrides(Struct, frozen=True, forbid_unknown_fields=True):
    """What a user states with `--wiring` and `--set`. Defaults follow LWT-80M's model card."""

    head_dim: Size = 64
    banks: Size = 4
    active_experts: Size = 2
    norm_eps: Positive = 1e-5
    loss_limit: Annotated[float, Meta(gt=0)] | None = None
    ignore: list[str] | str = []
    roles: dict[str, str] = {}
    choices: dict[str, str] = {}
    """Written beside the other keys."""


def read_overrides(path: Path | None, settings: Iterable[str]) -> Overrides:
    """A TOML file's keys, overridden by settings such as `qk_map=silu` or `roles.q=*.wq`."""
    try:
        keys = tomllib.loads(read_text(path)) if path else {}
    except tomllib.TOMLDecodeError as error:
        raise ModelError(f"{path} is not TOML: {error}.") from error
    for setting in settings:
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise ModelError(f"--set takes KEY=VALUE, not {setting}.")
        if key.startswith("roles.") and isinstance(keys.setdefault("roles", {}), dict):
            keys["roles"][key.removeprefix("roles.")] = value
        else:
            keys[key] = value

    _check_known("A key of the wiring", keys, [*CHOICES, *Overrides.__struct_fields__[:-1]])
    choices = {key: str(keys.pop(key)) for key in CHOICES if key in keys}
    for key, value in choices.items():
        _check_known(key, [value], CHOICES[key])
    try:
        overrides = msgspec.convert(keys | {"choices": choices}, Overrides, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"Cannot use the stated wiring: {error}.") from error
    _check_known("A role", overrides.roles, list(RULES))
    return overrides


def search_space(guess: RoleGuess, overrides: Overrides) -> SearchSpace:
    """What is left open by the tensors' shapes and by the user."""
    assignment, sizes = guess.assignments[0], guess.sizes
    forms = {role: sizes.forms(role, group) for role, group in assignment.items()}
    space: SearchSpace = {"assignment": tuple(range(len(guess.assignments))), **CHOICES}

    def shown(roles: Iterable[str]) -> list[str]:
        return [forms[role][0].storage for role in roles if len(forms.get(role, ())) == 1]

    for key, roles in ("expert_storage", EXPERT_MATRICES), ("mixer_storage", MIXER_MATRICES):
        votes = 2 * shown(roles) + shown(EXPERT_MATRICES + MIXER_MATRICES)
        likeliest = sorted(CHOICES[key], key=votes.count, reverse=True)
        is_open = any(len(forms.get(role, ())) > 1 for role in roles)
        space[key] = tuple(likeliest if is_open else likeliest[:1])
    if sizes.heads == 1 or sizes.banks == 1:
        space["outer_axis"] = ("bank",)
    if sizes.heads == 1 or "qkv" not in assignment:
        space["qkv_order"] = ("whole",)
    is_summed = "out" not in forms or forms["out"][0].stack.parts == 1
    if not is_summed:
        space["sum_scale"] = ("1",)
    gains = forms["head_norm"][0].stack.parts if "head_norm" in forms else 0
    allowed = {"none": not gains, "each_bank": True, "after_sum": is_summed and gains <= 1}
    space["head_norm"] = tuple(value for value, is_allowed in allowed.items() if is_allowed)

    for key, value in overrides.choices.items():
        if key in WIRING_CHOICES and value not in space[key]:
            raise ModelError(
                f"{key} is stated as {value}, but the tensors allow only {' or '.join(space[key])}."
            )
        space[key] = (value,)
    return space


def _check_known(what: str, values: Iterable[str], known: list[str] | tuple[str, ...]) -> None:
    for value in values:
        if value not in known:
            raise ModelError(f"{what} cannot be {value}; it is one of {', '.join(known)}.")
