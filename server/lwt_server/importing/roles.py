"""Gives each group of tensors its role, from the words of its name and its shape."""

import heapq
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from lwt_engine.errors import ModelError
from lwt_server.importing.names import Group, Shape, group_tensors
from lwt_server.importing.shapes import Sizes, possible_sizes

Assignment = dict[str, Group]
"""Maps each role, such as `q` or `router`, to the group of tensors that has it."""

MAX_ASSIGNMENTS = 24
_BEAM = 128
# The points that an assignment earns for each group of tensors.
_EXPLAINED = 1000
_NAMED = 10
_HINTED = 3
# More than a hint, which must not leave a usual role empty: `state_norm` may be the only norm.
_USUAL = 4

_MIXER = (
    "att|attn|attention|mix|mixer|mixing|rec|recur.*|rnn|gla|ssm|lwt|mem|memory|time|seq|wave.*"
)
_MOE = "moe|ffn?|mlp|feed|feedforward|experts?|exp|cheb.*"
_NORM = ".*norm.*|(sub)?ln[a-z]?|rms.*|gn"
_GAIN = f"{_NORM}|gamma|gains?|scales?"
_ANY_GAIN = f"{_GAIN}|[gn]"
_OF_Y = "(heads?|y|o|out|output|group|state|sub|banks?)(norm|ln)?|gn"
_BIAS = ".*bias(es)?"
_FORGET = "forget.*|decays?|alphas?|lambdas?|fgate|retain|retention|gk|fg|dt"
_GATE = "gates?|gating|g"
_SHORT_BIAS = f"b|b(f|a|{_FORGET}|{_GATE})|(f|a|{_FORGET}|{_GATE})b"
_VECTOR = f"{_NORM}|{_BIAS}"
_NOT_MIXER = f"{_VECTOR}|moe|ffn|mlp|experts?"
_NOT_MOE = f"{_VECTOR}|attn|attention"


class Rule(NamedTuple):
    """Patterns for whole words of a name, which may also have a `w` or `proj` stuck to them."""

    names: str
    """Words that name the role outright."""
    hints: tuple[str, ...] = ()
    """Weaker evidence. Each pattern that matches adds to the score."""
    never: str = ""
    """Words that rule the role out."""
    needs: str = ""
    """Keeps a stray vector from passing as a gain or a bias that a model may lack."""


RULES = {
    "embed": Rule(names=".*emb.*|wte|tok.*", never="pos.*|wpe"),
    "lm_head": Rule(names="lm|.*head|out|output|unemb.*|classifier|cls|logits", never="pos.*|wpe"),
    "final_norm": Rule(names=_GAIN, hints=("final|f|last|out|output",), never=f"{_BIAS}|emb.*"),
    "mix_norm": Rule(
        names=_GAIN,
        hints=(_MIXER, "1|in|input|pre"),
        never=f"{_BIAS}|q|k|post|moe|ffn|mlp",
        needs=_ANY_GAIN,
    ),
    "q": Rule(names="q|query|queries", never=_NOT_MIXER),
    "k": Rule(names="k|keys?", never=_NOT_MIXER),
    "v": Rule(names="v|val|values?", never=_NOT_MIXER),
    "qkv": Rule(names="qkv|query", hints=("in|input|fused",), never=_NOT_MIXER),
    "gate": Rule(names=_FORGET, hints=(f"{_GATE}|f|a", "banks?", _MIXER), never=_NOT_MIXER),
    "gate_bias": Rule(
        names=f"{_BIAS}|{_SHORT_BIAS}|logits?",
        never=f"{_NORM}|moe|ffn|mlp|experts?|router|q|k|v|o|out|qkv",
        needs=f"{_BIAS}|{_SHORT_BIAS}|{_FORGET}|{_GATE}",
    ),
    "head_norm": Rule(
        names=_GAIN,
        hints=(_OF_Y,),
        never=f"{_BIAS}|(q|k|qk)(norm)?|moe|ffn|mlp|experts?",
        needs=_GAIN,
    ),
    "out": Rule(names="o|out|output|merge|combine", hints=("proj|dense",), never=_NOT_MIXER),
    "moe_norm": Rule(
        names=_GAIN, hints=(_MOE, "2|post|out"), never=f"{_BIAS}|q|k|premix", needs=_ANY_GAIN
    ),
    "router": Rule(names="rout.*", hints=(_GATE, _MOE), never=_NOT_MOE),
    "premix": Rule(names="premix|pre", hints=("1|in|mix|gate", _MOE), never=_NOT_MOE),
    "premix_norm": Rule(
        names=_GAIN, hints=("premix|pre|z|inner", "experts?|e"), never=_BIAS, needs=_ANY_GAIN
    ),
    "up": Rule(names="up", hints=("2|3|mid", _MOE), never=_NOT_MOE),
    "down": Rule(names="down", hints=("2|3|o|out", _MOE), never=_NOT_MOE),
}
OUTSIDE_LAYERS = "embed", "lm_head", "final_norm"
REQUIRED = "embed", "q", "k", "v", "gate", "router", "premix", "up", "down"
_USUALLY_PRESENT = *REQUIRED, "qkv", "mix_norm", "moe_norm"


@dataclass(frozen=True)
class RoleGuess:
    shapes: Mapping[str, Shape]
    groups: list[Group]
    sizes: Sizes
    assignments: list[Assignment]
    """At least one. Names and shapes support all equally, so only the loss can choose."""

    @property
    def layers(self) -> list[int]:
        """As the file numbers them."""
        found = {n for group in self.assignments[0].values() for n in group.layers if n is not None}
        return sorted(found)

    def faults(self) -> list[str]:
        """Why the tensors are not those of an LWT, if they are not."""
        assignment, layers = self.assignments[0], self.layers
        faults = []
        if stray := [group.names[0] for group in self.groups if group not in assignment.values()]:
            listed = ", ".join(f"{name} {list(self.shapes[name])}" for name in stray[:3])
            more = " and others" if len(stray) > 3 else ""
            faults.append(f"nothing explains {listed}{more}")
        if missing := [role for role in REQUIRED if role not in _filled(*assignment)]:
            faults.append(f"no tensor fits the role of {', '.join(missing)}")
        if layers and len(layers) != layers[-1] + 1 - min(layers[0], 1):
            faults.append(f"its layers are numbered {layers}")
        for group in assignment.values():
            short = [n for n in layers if len(group.layers.get(n, ())) != group.parts]
            if short and group.in_layers:
                faults.append(f"layer {short[0]} lacks a tensor {group.pattern}")
            [(usual, _), *others] = Counter(self.shapes[name] for name in group.names).most_common()
            if others:
                odd = next(name for name in group.names if self.shapes[name] != usual)
                faults.append(f"{odd} is {list(self.shapes[odd])} and its like are {list(usual)}")
        return faults


def guess_roles(
    shapes: Mapping[str, Shape], head_dim: int, banks: int, stated_roles: Mapping[str, str]
) -> RoleGuess:
    """The assignments that explain the most tensors and, among those, suit their names best."""
    groups = group_tensors(shapes)
    points = {group: _points(group) for group in groups}
    if len(tables := [g for g in groups if not g.in_layers and len(g.shape) == 2]) == 1:
        # Of two tied tensors, a file may keep only the head's name.
        points[tables[0]].pop("lm_head", None)
    for role, pattern in stated_roles.items():
        matches = [g for g in groups if any(fnmatchcase(name, pattern) for name in g.names)]
        # The `*` of an index also matches the longer names of others.
        matches = [group for group in matches if group.pattern == pattern] or matches
        if len(matches) != 1:
            found = " and ".join(group.pattern for group in matches[:2]) or "no tensor"
            raise ModelError(f"The pattern {pattern} for {role} matches {found}.")
        points[matches[0]] = {role: 2 * _EXPLAINED}

    scored = [(*_assign(points, size), size) for size in possible_sizes(groups, head_dim, banks)]
    _, assignments, sizes = max(scored, key=lambda entry: entry[0])
    return RoleGuess(shapes, groups, sizes, assignments)


def _points(group: Group) -> dict[str, int]:
    """For each role that its name allows."""

    def has(pattern: str) -> bool:
        return bool(pattern) and any(
            map(re.compile(f"w?({pattern})(w|proj)?").fullmatch, group.words)
        )

    def points(role: str, rule: Rule) -> int:
        named = _NAMED if has(rule.names) else 0
        hinted = sum(_HINTED for hint in rule.hints if has(hint))
        usual = _USUAL if role in _USUALLY_PRESENT else 0
        return _EXPLAINED + named + hinted + usual

    return {
        role: points(role, rule)
        for role, rule in RULES.items()
        if group.in_layers != (role in OUTSIDE_LAYERS)
        and not has(rule.never)
        and (not rule.needs or has(rule.needs))
    }


def _assign(
    points: Mapping[Group, Mapping[str, int]], sizes: Sizes
) -> tuple[int, list[Assignment]]:
    """Keeps the best assignments of the groups so far, for each set of roles that they fill."""
    best: dict[frozenset[str], tuple[int, list[Assignment]]] = {frozenset(): (0, [{}])}
    for group, allowed in points.items():
        fitting = {role: _filled(role) for role in allowed if sizes.forms(role, group)}
        best = dict(heapq.nlargest(_BEAM, best.items(), key=lambda entry: entry[1][0]))
        for taken, (total, assignments) in list(best.items()):
            for role, filled in fitting.items():
                if taken.isdisjoint(filled):
                    score = total + allowed[role]
                    to_beat, tied = best.get(taken | filled, (0, []))
                    if score >= to_beat:
                        longer = [assignment | {role: group} for assignment in assignments]
                        kept = (tied if score == to_beat else []) + longer
                        best[taken | filled] = score, kept[:MAX_ASSIGNMENTS]
    return max(best.values(), key=lambda entry: entry[0])


def _filled(*roles: str) -> frozenset[str]:
    return frozenset(part for role in roles for part in (role if role == "qkv" else [role]))
