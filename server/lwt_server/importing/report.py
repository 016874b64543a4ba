"""What `lwt import` and `lwt inspect` print."""

import math
import shlex
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from lwt_engine.shared.configs.lwt import LWTConfig
from lwt_server.importing.names import read_header
from lwt_server.importing.roles import RULES, RoleGuess, guess_roles
from lwt_server.importing.wiring import (
    CHOICES,
    LAYOUT_CHOICES,
    WIRING_CHOICES,
    Candidate,
    Overrides,
)

if TYPE_CHECKING:
    from lwt_server.importing.search import Outcome

_MERGES = {"concat": "concatenated", "sum": "summed", "bare_sum": "summed with no projection"}


def describe(
    guess: RoleGuess, config: LWTConfig, outcome: "Outcome", limit: float, eos: str
) -> str:
    best, assignment = outcome.best, guess.assignments[outcome.best.assignment]
    first_role, *other_roles = (f"{r} = {assignment[r].pattern}" for r in RULES if r in assignment)
    ties = outcome.near_ties
    gates = guess.sizes.forms("gate", assignment["gate"])[0].stack.outputs
    gate = {config.heads: "bank and head", 1: "bank"}.get(gates, "bank, head and key channel")
    kind = "SFT, with the Alpaca template" if config.template else "base"
    loss = f"{outcome.bits_per_byte:.3f} bits a byte (limit {limit:.2f}), {outcome.nats:.3f} nats"
    rows = [
        ("Roles:", first_role),
        *(("", role) for role in other_roles),
        ("Model:", f"{_sizes(guess)}; {kind}; EOS {eos} ({config.eos_token_id})"),
        ("Shapes:", f"a gate for each {gate}; banks {_MERGES[config.merge]}"),
        ("Layout:", " ".join(f"{key}={getattr(best, key)}" for key in LAYOUT_CHOICES)),
        ("Wiring:", wiring(best)),
        ("Loss:", f"{loss} a token"),
    ]
    # Each tie's flags pin all that is contested, or a new search could settle on a third.
    agreed = set(_settings(guess, best)).intersection(*(_settings(guess, c) for c in ties))
    for other, gap in ties.items():
        contested = [setting for setting in _settings(guess, other) if setting not in agreed]
        flags = " ".join(f"--set {shlex.quote(setting)}" for setting in contested)
        rows.append(("Near tie:", f"{gap:+.4f} nats; to pick it, run `lwt import` with {flags}"))
    return "\n".join(f"{label:10}{text}" for label, text in rows)


def wiring(candidate: Candidate) -> str:
    return " ".join(f"{key}={getattr(candidate, key)}" for key in WIRING_CHOICES)


def list_tensors(path: Path) -> str:
    header, defaults = read_header(path), Overrides()
    shapes = {name: info.shape for name, info in header.items()}
    guess = guess_roles(shapes, defaults.head_dim, defaults.banks, defaults.roles)
    roles: defaultdict[str, set[str]] = defaultdict(set)
    for assignment in guess.assignments:
        for role, group in assignment.items():
            for name in group.names:
                roles[name].add(role)

    rows = [("tensor", "type", "shape", "role")] + [
        (name, dtype, str(list(shape)), " or ".join(sorted(roles[name])) or "?")
        for name, (shape, dtype) in header.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = sum(map(math.prod, shapes.values()))
    faults = "; ".join(guess.faults())
    verdict = f"Not readable as an LWT: {faults}." if faults else f"An LWT: {_sizes(guess)}."
    return "\n".join([f"{path.name}: {len(header)} tensors, {total:,} numbers", *lines, verdict])


def _settings(guess: RoleGuess, candidate: Candidate) -> list[str]:
    assignment = guess.assignments[candidate.assignment]
    roles = [f"roles.{role}={group.pattern}" for role, group in assignment.items()]
    return roles + [f"{key}={getattr(candidate, key)}" for key in CHOICES]


def _sizes(guess: RoleGuess) -> str:
    sizes = guess.sizes
    return (
        f"{len(guess.layers)} layers of width {sizes.dim}, {sizes.heads} heads of "
        f"{sizes.head_dim}, {sizes.banks} banks, {sizes.experts} experts of {sizes.expert_dim}, "
        f"{sizes.vocab:,} tokens"
    )
