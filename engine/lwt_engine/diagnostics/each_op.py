"""Each op against the reference, at a model's sizes."""

import inspect
import math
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
from lwt_engine.models.cache import Cache, empty_kv
from lwt_engine.models.families import FAMILIES
from lwt_engine.ops.interface import CPU, Batch, Experts, KVPages, Ops, SamplerState
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.settings import PAGE_SIZE
from lwt_engine.step.sampler import Sampler

TOLERANCE = 2e-3
"""Of the results' size. It allows for gfx90a, whose matrix units drop subnormal float16 weights."""

# Between them, these reach every size of tile.
ROW_COUNTS = (1, 9, 200, 2100)
_MAX_SEQUENCES = 8
_MAX_ROWS = 1 << 15
"""Of the embedding and the head, which would be most of the work. The sampler gets them all."""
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
    vocab_size = config.vocab_size
    few_tokens = {"vocab_size": min(vocab_size, _MAX_ROWS), "bos_token_id": 0, "eos_token_id": 0}
    config = msgspec.structs.replace(config.reduced(), **few_tokens)
    weights = {name: weight.half().float() for name, weight in untrained_weights(config).items()}
    reference = CautiousOps(weight_format=ops.weight_format)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        cases = (case for n in row_counts for case in _cases(config, weights, n, vocab_size))
        for name, rows, arguments in cases:
            actual, expected = (_outcome(o, name, rows, arguments) for o in (ops, reference))
            size = max(1, float(expected.nan_to_num().square().mean().sqrt()))
            errors[name] = max(errors.get(name, 0), largest_error(actual, expected) / size)
    return errors


def _outcome(ops: Ops[Any], name: str, rows: int, arguments: tuple[Any, ...]) -> Tensor:
    """The result, followed by the tensors that an op may write to."""
    result, copies = call_op(ops, name, rows, *arguments)
    tensors = [c for c, given in zip(copies, arguments, strict=True) if isinstance(given, Tensor)]
    tensors += [copy.counts for copy in copies if isinstance(copy, SamplerState)]
    tensors += [t for copy in copies if isinstance(copy, KVPages) for t in (copy.keys, copy.values)]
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
            kind = name, *map(_kind_of, bound.args)
            self.calls.setdefault(kind, (name, tuple(map(self._marked, bound.args))))
            return cast(Tensor, op(*given, **named))

        return spy

    def _marked(self, argument: Any) -> Any:
        if isinstance(argument, Experts):
            return replace(argument, **{k: self._marked(v) for k, v in vars(argument).items()})
        return self._packed.get(id(argument), argument)


def _kind_of(argument: Any) -> Any:
    """What may choose another kernel."""
    return argument if isinstance(argument, str) else getattr(argument, "shape", type(argument))


def _random_step(config: ModelConfig, rows: int) -> tuple[Batch, Cache]:
    """A few short sequences and a long one. Each has read about a page already."""
    sequences, window = min(max(1, rows // 3), _MAX_SEQUENCES), config.max_context or rows
    lengths = [1] * (sequences - 1) + [min(rows - sequences + 1, window)]
    firsts = reversed(range(PAGE_SIZE - 3, PAGE_SIZE - 3 + sequences))
    ends = [min(first + n, window) for first, n in zip(firsts, lengths, strict=True)]
    positions = torch.cat(
        [torch.arange(end - n, end) for end, n in zip(ends, lengths, strict=True)]
    )
    starts, slots = torch.tensor([0, *accumulate(lengths)]), torch.randperm(sequences)
    states = torch.randn(sequences, *config.state_shape)
    if config.kv is None:
        return Batch(starts, slots, positions=positions), Cache(states)
    counts = [math.ceil(end / PAGE_SIZE) for end in ends]
    page_table = torch.zeros(sequences, max(counts), dtype=torch.int32)
    for slot, pages in zip(
        slots, torch.randperm(sum(counts)).split_with_sizes(counts), strict=True
    ):
        page_table[slot, : len(pages)] = pages
    kv = empty_kv(config.kv, sum(counts), PAGE_SIZE, CPU).normal_()
    return Batch(starts, slots, positions=positions, page_table=page_table), Cache(states, kv)


def _cases(
    config: ModelConfig, weights: dict[str, Tensor], rows: int, vocab_size: int
) -> Iterator[Case]:
    """The calls that an untrained model makes."""
    batch, cache = _random_step(config, rows)
    sequences = len(batch.slots)
    spy = _Spy()
    model = FAMILIES[config.model_type](config, weights.__getitem__, cast(Ops[Any], spy))
    tokens = torch.randint(config.vocab_size, (int(batch.starts[-1]),))
    hidden = model.forward(tokens, batch, cache)
    logits = model.logits(spy.take_rows(hidden, batch.starts[1:] - 1))

    logits = torch.cat([logits, torch.randn(sequences, vocab_size - config.vocab_size)], dim=1)
    sampler = Sampler(sequences, vocab_size, CPU)
    for slot in range(sequences):
        sampler.reset(slot, _SAMPLINGS[slot % len(_SAMPLINGS)])
    sampler.state.counts.random_(2)
    spy.sample(4 * logits, batch.slots, torch.rand(sequences), sampler.state)
    for name, arguments in spy.calls.values():
        place = 1 if name == "take_rows" or arguments[0] is None else 0
        marked = *arguments[:place], Rows(arguments[place]), *arguments[place + 1 :]
        yield name, len(arguments[place]), marked
