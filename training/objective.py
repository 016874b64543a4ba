"""The loss, through the engine's own model with a differentiable recurrence."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from lwt_engine.models.lwt import LWT
from lwt_engine.ops.interface import Experts, Packing
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.configs.lwt import LWTConfig
from training.chunked import chunked_recurrence
from training.data import NO_LOSS, Batch

# A gate of e^-30 erases the state, which keeps packed examples apart.
FORGET = -30.0

_recurrence = torch.compile(chunked_recurrence)


class TrainingOps(ReferenceOps):
    def __init__(self) -> None:
        super().__init__()
        self.imbalances: list[Tensor] = []

    def recurrence(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_gate: Tensor,
        scale: float,
        pool: Tensor,
        packing: Packing,
    ) -> Tensor:
        log_gate = log_gate.index_fill(0, packing.starts[:-1], FORGET)
        return _recurrence(q * scale, k, v, log_gate, pool[0])[0]

    def route(self, scores: Tensor, experts: Experts[Tensor]) -> tuple[Tensor, Tensor]:
        chosen, weights = super().route(scores.float(), experts)
        count = scores.shape[1]
        load = chosen.flatten().bincount(minlength=count) / chosen.numel()
        self.imbalances.append(count * (load * scores.float().softmax(-1).mean(0)).sum())
        return chosen, weights


def losses(config: LWTConfig, weights: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
    """Each predicted token's cross-entropy, and the routers' imbalance (1 when even)."""
    ops = TrainingOps()
    model = LWT(config, weights.__getitem__, ops)
    pool = torch.zeros(1, *config.state_shape)
    packing = Packing(batch.starts, torch.zeros_like(batch.starts[1:]))
    predicted = batch.targets != NO_LOSS
    hidden = model.forward(batch.tokens, packing, pool)[predicted]
    entropies = _cross_entropy(model.logits(hidden), batch.targets[predicted])
    return entropies, torch.stack(ops.imbalances).mean()


@torch.compile(dynamic=True)
def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits, targets, reduction="none")
