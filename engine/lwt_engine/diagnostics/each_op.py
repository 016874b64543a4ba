"""Each op against the reference, at a model's sizes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

import msgspec
import torch
from torch import Tensor

from lwt_engine.diagnostics.calls import Rows, Weight, call_op
from lwt_engine.diagnostics.near_ties import CautiousOps, largest_error
from lwt_engine.diagnostics.untrained import untrained_weights
from lwt_engine.messages import Sampling
from lwt_engine.models.cache import Cache
from lwt_engine.models.families import FAMILIES
from lwt_engine.ops.interface import CPU, Batch, Experts, Ops, SamplerState
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.step.sampler import Sampler

TOLERANCE = 2e-3
"""Of the results' size. It allows for gfx90a, whose matrix units drop subnormal float16 weights."""

# Between them, these reach every size of tile.
ROW_COUNTS = (1, 9, 200, 2100)
_MAX_SEQUENCES = 8
_SAMPLINGS = (
    Sampling(temperature=0, repetition_penalty=1.5),
    Sampling(temperature=0.7, top_k=40, presence_penalty=1, logit_bias={1: 5}),
    Sampling(top_p=0.5, frequency_penalty=0.5),
    Sampling(min_p=0.05),
    Sampling(temperature=0.3),
)

Case = tuple[str, int, tuple[Any, ...]]
"""An op's name, a number of rows, and its arguments."""


def op_errors(ops: Ops[Any], config: ModelConfig, row_counts: tuple[int, ...]) -> dict[str, float]:
    errors: dict[str, float] = {}
    config = msgspec.structs.replace(config, layers=1)
    weights = {name: weight.half().float() for name, weight in untrained_weights(config).items()}
    reference = CautiousOps(weight_format=ops.weight_format)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name, rows, arguments in (c for n in row_counts for c in _cases(config, weights, n)):
            actual, expected = (_outcome(o, name, rows, arguments) for o in (ops, reference))
            size = max(1, float(expected.nan_to_num().square().mean().sqrt()))
            errors[name] = max(errors.get(name, 0), largest_error(actual, expected) / size)
    return errors


def _outcome(ops: Ops[Any], name: str, rows: int, arguments: tuple[Any, ...]) -> Tensor:
    """The result, followed by the tensors that an op may write to."""
    result, copies = call_op(ops, name, rows, *arguments)
    tensors = [c for c, given in zip(copies, arguments, strict=True) if isinstance(given, Tensor)]
    tensors += [copy.counts for copy in copies if isinstance(copy, SamplerState)]
    return torch.cat([tensor.flatten().float().cpu() for tensor in (result, *tensors)])


class _Spy:
    """The reference ops, which also note the first call of each kind."""

    device = CPU

    def __init__(self) -> None:
        self.calls: dict[tuple[Any, ...], tuple[str, tuple[Any, ...]]] = {}
        self._ops, self._packed = ReferenceOps(), dict[int, Weight]()

    def pack(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        self._packed[id(weight)] = Weight(weight, dtype)
        return weight

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        op = getattr(self._ops, name)

        def spy(*given: Any, **named: Any) -> Tensor:
            bound = inspect.signature(op).bind(*given, **named)
            bound.apply_defaults()
            kind = name, *(getattr(argument, "shape", None) for argument in bound.args)
            self.calls.setdefault(kind, (name, tuple(map(self._marked, bound.args))))
            return cast(Tensor, op(*given, **named))

        return spy

    def _marked(self, argument: Any) -> Any:
        if isinstance(argument, Experts):
            return replace(argument, **{k: self._marked(v) for k, v in vars(argument).items()})
        return self._packed.get(id(argument), argument)


def _cases(config: ModelConfig, weights: dict[str, Tensor], rows: int) -> Iterator[Case]:
    """The calls that an untrained model makes, on a few short sequences and a long one."""
    sequences, longest = min(max(1, rows // 3), _MAX_SEQUENCES), config.max_context or rows
    lengths = [1] * (sequences - 1) + [min(rows - sequences + 1, longest)]
    starts, positions = [0, *accumulate(lengths)], torch.cat([torch.arange(n) for n in lengths])
    batch = Batch(torch.tensor(starts), torch.randperm(sequences), positions=positions)
    spy = _Spy()
    model = FAMILIES[config.model_type](config, weights.__getitem__, cast(Ops[Any], spy))
    tokens = torch.randint(config.vocab_size, (starts[-1],))
    hidden = model.forward(tokens, batch, Cache(torch.randn(sequences, *config.state_shape)))
    logits = model.logits(spy.take_rows(hidden, batch.starts[1:] - 1))

    sampler = Sampler(sequences, config.vocab_size, CPU)
    for slot in range(sequences):
        sampler.reset(slot, _SAMPLINGS[slot % len(_SAMPLINGS)])
    sampler.state.counts.random_(2)
    spy.sample(4 * logits, batch.slots, torch.rand(sequences), sampler.state)
    for name, arguments in spy.calls.values():
        place = int(name == "take_rows")
        marked = *arguments[:place], Rows(arguments[place]), *arguments[place + 1 :]
        yield name, len(arguments[place]), marked
