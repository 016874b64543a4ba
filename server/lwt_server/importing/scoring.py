"""A candidate's loss on the text, from the engine's own forward pass."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lwt_engine.models.base import Loader
from lwt_engine.models.cache import Cache
from lwt_engine.models.lwt import LWT
from lwt_engine.ops.interface import Batch, Ops
from lwt_server.importing.folding import Checkpoint
from lwt_server.importing.text import Passage
from lwt_server.importing.wiring import Candidate

_NOT_FINITE_LOSS = 1e4
Packed = dict[tuple[str, ...], tuple[Hashable, Any]]


class Scorer:
    def __init__(self, checkpoint: Checkpoint, passages: list[Passage], ops: Ops[Any]) -> None:
        self._checkpoint, self.passages, self._ops = checkpoint, passages, ops
        self._packed: Packed = {}
        self._scored: dict[Candidate, list[Tensor]] = {}

    def losses(self, candidate: Candidate, passages: int) -> Tensor:
        """In nats, for each scored token of that many of the first passages."""
        done = self._scored.setdefault(candidate, [])
        if wanted := self.passages[len(done) : passages]:
            done += self._score(candidate, wanted)
        return torch.cat(done[:passages])

    def _score(self, candidate: Candidate, passages: list[Passage]) -> Iterator[Tensor]:
        model = _SharingLWT(self._checkpoint, candidate, self._packed, self._ops)
        max_rows = max(len(passage.tokens) for passage in passages)
        tokens, starts, slots = (torch.zeros(size, dtype=torch.int64) for size in (max_rows, 2, 1))
        states, logits = torch.empty(1, *model.config.state_shape), torch.empty(0)

        def forward(rows: int) -> None:
            nonlocal logits
            logits = model.logits(model.forward(tokens[:rows], Batch(starts, slots), Cache(states)))

        run = self._ops.prepare((forward, max_rows))
        for passage in passages:
            rows, first = len(passage.tokens), passage.first_scored
            tokens[:rows], starts[1] = torch.tensor(passage.tokens), rows
            states.zero_()
            run(rows)
            predicted, targets = logits[first - 1 : rows - 1], tokens[first:rows]
            losses = functional.cross_entropy(predicted, targets, reduction="none")
            yield losses.nan_to_num(_NOT_FINITE_LOSS, _NOT_FINITE_LOSS)


class _SharingLWT(LWT[Any]):
    """Takes over the packed matrices of the last candidate, wherever they are the same."""

    def __init__(
        self, checkpoint: Checkpoint, candidate: Candidate, packed: Packed, ops: Ops[Any]
    ) -> None:
        self.config, self.ops = checkpoint.config(candidate), ops
        shapes = self.tensor_shapes(self.config)

        class Sharing(Loader[Any]):
            def matrix(self, *names: str, dtype: torch.dtype | None = None) -> Any:
                cache_key = tuple(checkpoint.cache_key(candidate, name) for name in names)
                if names not in packed or packed[names][0] != cache_key:
                    packed[names] = cache_key, super().matrix(*names, dtype=dtype)
                return packed[names][1]

        self._load(Sharing(lambda n: checkpoint.weight(candidate, n, shapes[n]), ops, None))
