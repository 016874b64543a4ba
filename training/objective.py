"""The loss, through the engine's own model with a differentiable recurrence."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from lwt_engine.models.cache import Cache
from lwt_engine.models.lwt import LWT
from lwt_engine.ops.interface import Batch, Experts
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.configs.lwt import LWTConfig
from training.chunked import chunked_recurrence
from training.data import NO_LOSS, TrainingBatch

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
        states: Tensor,
        batch: Batch,
        beta: Tensor | None = None,
    ) -> Tensor:
        assert beta is None, "Only LWT is trained."
        log_gate = log_gate.index_fill(0, batch.starts[:-1], FORGET)
        return _recurrence(q * scale, k, v, log_gate, states[0])[0]

    def route(self, scores: Tensor, experts: Experts[Tensor]) -> tuple[Tensor, Tensor]:
        chosen, weights = super().route(scores.float(), experts)
        count = scores.shape[1]
        load = chosen.flatten().bincount(minlength=count) / chosen.numel()
        self.imbalances.append(count * (load * scores.float().softmax(-1).mean(0)).sum())
        return chosen, weights


def losses(
    config: LWTConfig, weights: Mapping[str, Tensor], examples: TrainingBatch
) -> tuple[Tensor, Tensor]:
    """Each predicted token's cross-entropy, and the routers' imbalance (1 when even)."""
    ops = TrainingOps()
    model = LWT(config, weights.__getitem__, ops)
    states = torch.zeros(1, *config.state_shape)
    batch = Batch(examples.starts, torch.zeros_like(examples.starts[1:]))
    predicted = examples.targets != NO_LOSS
    hidden = model.forward(examples.tokens, batch, Cache(states))[predicted]
    entropies = _cross_entropy(model.logits(hidden), examples.targets[predicted])
    return entropies, torch.stack(ops.imbalances).mean()


@torch.compile(dynamic=True)
def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits, targets, reduction="none")
