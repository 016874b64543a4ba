"""A reference that declines to answer where rounding would decide."""

import torch
from torch import Tensor

from lwt_engine.ops.interface import Experts
from lwt_engine.ops.reference import ReferenceOps

_NEAR_TIE = 1e-3
"""Relative to the size of the scores."""


class CautiousOps(ReferenceOps):
    """Where two experts nearly tie, either is right, so all that follows from the choice is NaN."""

    def route(self, scores: Tensor, experts: Experts[Tensor]) -> tuple[Tensor, Tensor]:
        chosen, weights = super().route(scores, experts)
        if (active := experts.active) < scores.shape[1]:
            gaps = -scores.topk(active + 1).values.diff()[:, -1:]
            size = scores.square().mean(1, keepdim=True).sqrt()
            weights = weights.masked_fill(gaps <= _NEAR_TIE * size, torch.nan)
        return chosen, weights


def largest_error(actual: Tensor, expected: Tensor) -> float:
    """Over what the reference answered. It is infinite if `actual` is NaN there, or if none is."""
    errors = (actual - expected)[~expected.isnan()].abs().nan_to_num(torch.inf, torch.inf)
    return float(errors.max()) if len(errors) else torch.inf
