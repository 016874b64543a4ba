"""Screens every wiring on a little text, and decides among the best on all of it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

from torch import Tensor

from lwt_server.importing.scoring import Scorer
from lwt_server.importing.wiring import LAYOUT_CHOICES, WIRING_CHOICES, Candidate, SearchSpace

Track = Callable[[Sequence[Candidate], str], Iterable[Candidate]]
"""Shows the progress through a round's candidates, under a title."""

SCREEN_TOKENS, SHORTLIST_TOKENS = 200, 800
MAX_ROUNDS = 3
# How many candidates go on: to the search of layouts, to the shortlist, and to the whole text.
BEST_WIRINGS = 3
SHORTLIST = 8
FINALISTS = 4
# In nats a token. A candidate that trails by more is not worth more text.
MAX_GAP = 0.4
NEAR_TIE = 0.02
_ROUNDING = 1e-3
_ROLE_THAT_ABLATES = {"recurrence": "v", "experts": "down"}


@dataclass(frozen=True)
class Outcome:
    best: Candidate
    nats: float
    bits_per_byte: float
    near_ties: dict[Candidate, float]
    """How many nats a token each trails by."""
    unneeded_blocks: list[str]
    """Of the recurrence and the experts, those that the model does no worse without."""


def search(scorer: Scorer, space: SearchSpace, track: Track) -> Outcome:
    lengths = list(accumulate(len(p.tokens) - p.first_scored for p in scorer.passages))
    short, medium = (bisect_left(lengths, n) + 1 for n in (SCREEN_TOKENS, SHORTLIST_TOKENS))
    whole = len(lengths)

    def rank(candidates: Iterable[Candidate], passages: int, title: str) -> dict[Candidate, float]:
        # Candidates with the very same loss are one model, and the likeliest stands for it.
        distinct: dict[float, Candidate] = {}
        for candidate in track(sorted(set(candidates), key=place), title):
            distinct.setdefault(
                float(scorer.losses(candidate, passages).double().mean()), candidate
            )
        means = {candidate: mean + penalty(candidate) for mean, candidate in distinct.items()}
        return dict(sorted(means.items(), key=lambda entry: entry[1]))

    def penalty(candidate: Candidate) -> float:
        """An unusual layout must win by more than chance."""
        unusual = [key for key in LAYOUT_CHOICES if getattr(candidate, key) != space[key][0]]
        return len(unusual) * NEAR_TIE / 2

    def place(candidate: Candidate) -> list[int]:
        return [values.index(getattr(candidate, key)) for key, values in space.items()]

    # Wirings interact, so all are tried. A wrong layout is ruinous under any wiring, so layouts
    # are changed a choice at a time.
    best = Candidate(*(values[0] for values in space.values()))
    screened: dict[Candidate, float] = {}
    for _ in range(MAX_ROUNDS):
        wirings = rank(_wirings(best, space), short, "Screening wirings")
        best_wirings = list(wirings)[:BEST_WIRINGS]
        layouts = rank((c for w in best_wirings for c in _layouts(w, space)), short, "Layouts")
        screened |= wirings | layouts
        if (best := min(screened, key=screened.__getitem__)) in wirings:
            break

    shortlist = rank(_closest(screened, SHORTLIST), medium, "Shortlist")
    finalists = _closest(shortlist, FINALISTS)
    # The router is the closest call, so both of its values always get the whole text.
    finalists += [finalists[0]._replace(router_softmax=value) for value in space["router_softmax"]]
    best, *others = rank(finalists, whole, "Deciding")
    losses = scorer.losses(best, whole)
    gaps = {other: scorer.losses(other, whole) - losses for other in others}
    gaps = {other: gap for other, gap in gaps.items() if gap.abs().max() > _ROUNDING}
    ties = {
        c: float(gap.mean()) for c, gap in gaps.items() if gap.mean() < max(NEAR_TIE, _noise(gap))
    }

    # A head norm cancels the scale of q but for its epsilon, which tells only when y is tiny.
    if best.head_norm != "none":
        rescaled = best._replace(q_scale=space["q_scale"][-1])
        gap = losses - scorer.losses(rescaled, whole)
        if gap.mean() > _noise(gap):
            best, losses = rescaled, scorer.losses(rescaled, whole)
            ties = {tie._replace(q_scale=best.q_scale): behind for tie, behind in ties.items()}

    scored_bytes = sum(passage.scored_bytes for passage in scorer.passages)
    return Outcome(
        best=best,
        nats=float(losses.mean()),
        bits_per_byte=float(losses.sum()) / math.log(2) / scored_bytes,
        near_ties=ties,
        unneeded_blocks=[
            block
            for block, role in _ROLE_THAT_ABLATES.items()
            if scorer.losses(best._replace(ablated=role), whole).sum() <= losses.sum()
        ],
    )


def _wirings(layout: Candidate, space: SearchSpace) -> Iterable[Candidate]:
    """Without those that differ only in a scale that a head norm cancels."""
    for values in product(*(space[key] for key in WIRING_CHOICES)):
        candidate = layout._replace(**dict(zip(WIRING_CHOICES, values, strict=True)))
        if candidate.head_norm != "none":
            candidate = candidate._replace(q_scale=space["q_scale"][0])
        if candidate.head_norm == "after_sum":
            candidate = candidate._replace(sum_scale=space["sum_scale"][0])
        yield candidate


def _layouts(candidate: Candidate, space: SearchSpace) -> Iterable[Candidate]:
    for key in space.keys() - WIRING_CHOICES.keys():
        yield from (candidate._replace(**{key: value}) for value in space[key])


def _closest(means: dict[Candidate, float], limit: int) -> list[Candidate]:
    ranked = sorted(means, key=means.__getitem__)[:limit]
    return [candidate for candidate in ranked if means[candidate] <= means[ranked[0]] + MAX_GAP]


def _noise(gap: Tensor) -> float:
    """Two standard errors of its mean."""
    return 2 * float(gap.std()) / math.sqrt(len(gap))
