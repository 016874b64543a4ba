"""Watches a model's own forward pass for its gates and its choice of experts.

Traces have an engine of their own, on the same weights, so other requests' steps hold none of this.
"""

import copy
from collections import deque
from typing import Any, cast

import torch
from torch import Tensor

from lwt_engine.engine import Engine
from lwt_engine.messages import Trace, Update
from lwt_engine.ops.interface import Experts, Norm, Ops
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.settings import MAX_TRACED_TOKENS, PAGE_SIZE
from lwt_engine.step.sequence import Chunk

_ROWS = 128


class _Tap:
    """Passes calls on to a back end. A result that it keeps is not overwritten by later calls."""

    def __init__(self, ops: Ops[Any], config: ModelConfig) -> None:
        self._ops = ops
        # As long as one pass, so that each pushes out all of the one before.
        self.log_gates = deque[Tensor](maxlen=len(config.gated_layers))
        self.routers = deque[tuple[Tensor, Experts[Any]]](maxlen=config.layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def recurrence(self, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, *rest: Any) -> Tensor:
        self.log_gates.append(log_gate)
        return self._ops.recurrence(q, k, v, log_gate, *rest)

    def experts(self, x: Tensor, experts: Experts[Any], norm: Norm) -> Tensor:
        # The op is fused, and shows no scores.
        scores = self._ops.linear(x, experts.router, norm)
        self.routers.append((scores, experts))
        return self._ops.experts(x, experts, norm)


class TracingEngine(Engine):
    """Takes requests for one token, since the tap keeps only the pass that reads prompts."""

    def __init__(self, engine: Engine) -> None:
        model = copy.copy(engine.model)
        self._tap = _Tap(model.ops, model.config)
        model.ops = cast(Ops[Any], self._tap)
        super().__init__(
            model,
            1,
            _ROWS,
            prefill_budget_while_decoding=engine.scheduler.prefill_budget_while_decoding,
            pages=min(engine.max_context or 0, MAX_TRACED_TOKENS) // PAGE_SIZE + 2,
        )

    def _record(self, chunk: Chunk, update: Update) -> Update:
        rows, banks = chunk.length, self.config.timescales
        forget_rates = [
            -g[:rows].expm1().reshape(rows, banks, -1).mean(2) for g in self._tap.log_gates
        ]
        routers = self._tap.routers
        routes = [ReferenceOps().route(scores[:rows], experts) for scores, experts in routers]
        # A trace that was paused reads again what it has already reported.
        first = max(0, chunk.sequence.num_scored - 1 - chunk.sequence.num_computed)
        update.trace = Trace(
            forget_rates=_by_token(forget_rates, rows)[first:],
            experts=_by_token([chosen for chosen, _ in routes], rows)[first:],
            expert_weights=_by_token([weights for _, weights in routes], rows)[first:],
            expert_count=routers[0][0].shape[1] if routers else 0,
        )
        return super()._record(chunk, update)


def _by_token(layers: list[Tensor], rows: int) -> list[Any]:
    return torch.stack(layers, 1).tolist() if layers else [[]] * rows
