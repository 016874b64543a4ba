"""The records of `make bench` as tables and a plot."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.contenders import HTTP, Figures
from benchmarks.worker import ENGINE, PEER, PLAIN
from lwt_engine.diagnostics.untrained import LWT_80M
from lwt_engine.models.families import tensor_shapes

MAMBA, LWT, QWEN = "Mamba-2", "LWT-80M", "Qwen3.5-0.8B"
WITH_PEER = MAMBA, QWEN
"""The models that llama.cpp can run."""
SAMPLED, GREEDY, PREFILL, MEMORY = "sampled", "greedy", "prefill", "memory"
BANDWIDTH, ARITHMETIC = "bandwidth", "arithmetic"

_BYTES_PER_WEIGHT = {"float16": 2, "int8": 1}
_HEADLINE_PROMPT = 2048
_EXPERT_ROLES = "premix", "premix_norm", "up", "down"


class Record(NamedTuple):
    model: str
    weights: str
    kind: str
    work: str
    size: int
    """Streams, or a prompt's tokens."""
    figures: Figures


def _values(records: list[Record], *key: object, figure: str = "rate") -> list[float]:
    return [record.figures[figure] for record in records if record[: len(key)] == key]


def _distinct(records: list[Record], field: str, model: str, work: str) -> list[object]:
    return list(
        dict.fromkeys(getattr(r, field) for r in records if (r.model, r.work) == (model, work))
    )


def _spread(values: list[float], form: str = ",.0f") -> str:
    if not values:
        return ""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def weights_per_token() -> float:
    """Of LWT-80M: all but those of the experts that a token does not choose."""
    share = LWT_80M.active_experts / LWT_80M.experts
    shapes = tensor_shapes(LWT_80M).items()
    return sum(math.prod(s) * (share if n.endswith(_EXPERT_ROLES) else 1) for n, s in shapes)


def ratios(records: list[Record]) -> Iterator[list[str]]:
    def ours(model: str, work: str, size: int) -> Callable[[str], list[float]]:
        return lambda weights: _values(records, model, weights, HTTP, work, size)

    def row(
        label: str, rates: Callable[[str], list[float]], bases: Callable[[str], list[float]]
    ) -> list[str]:
        pairs = (zip(rates(weights), bases(weights), strict=False) for weights in _BYTES_PER_WEIGHT)
        return [label, *(_spread([a / b for a, b in each], ".2f") for each in pairs)]

    headlines = (
        ("32 streams", SAMPLED, 32),
        (f"a prompt of {_HEADLINE_PROMPT:,}", PREFILL, _HEADLINE_PROMPT),
        ("1 stream", SAMPLED, 1),
    )
    for model in dict.fromkeys(r.model for r in records if r.kind == PEER):
        for label, work, size in headlines:
            peer = {w: _values(records, model, w, PEER, work, size) for w in _BYTES_PER_WEIGHT}
            yield row(
                f"{model}, {label}, against {PEER}", ours(model, work, size), peer.__getitem__
            )
    if alone := ours(LWT, SAMPLED, 1)("float16"):
        limits = {
            w: [
                read / size / weights_per_token()
                for read in _values(records, LWT, w, "", BANDWIDTH)
            ]
            for w, size in _BYTES_PER_WEIGHT.items()
        }
        label = f"{LWT}, 1 stream, against bandwidth ÷ bytes a token"
        yield row(label, ours(LWT, SAMPLED, 1), limits.__getitem__)
        label = f"{LWT}, 32 streams, against 1 in float16"
        yield row(label, ours(LWT, SAMPLED, 32), lambda _: [median(alone)] * len(alone))


def _model_tables(records: list[Record], model: str) -> Iterator[str]:
    other, other_weights = (PEER, None) if model in WITH_PEER else (PLAIN, "float32")
    precisions = [
        w for w in _BYTES_PER_WEIGHT if w in _distinct(records, "weights", model, SAMPLED)
    ]

    def rates(weights: str, work: str, size: object) -> list[str]:
        entrants = (other_weights or weights, other), (weights, ENGINE), (weights, HTTP)
        return [_spread(_values(records, model, *entrant, work, size)) for entrant in entrants]

    def decode_row(weights: str, size: object) -> list[str]:
        greedy = (_values(records, model, weights, kind, GREEDY, size) for kind in (ENGINE, HTTP))
        key = model, weights, HTTP, SAMPLED, size
        waits = (_values(records, *key, figure=figure) for figure in ("first", "p99"))
        return [
            *(weights, str(size), *rates(weights, SAMPLED, size)),
            " / ".join(f"{median(values):,.0f}" for values in greedy if values),
            *(f"{1000 * median(values):,.1f}" for values in waits),
        ]

    kinds = [other, "Our engine", "Over HTTP"]
    header = [
        "Weights",
        "Streams",
        *kinds,
        "Greedy: engine / HTTP",
        "First token, ms",
        "p99 gap, ms",
    ]
    sizes = _distinct(records, "size", model, SAMPLED)
    yield _table(header, (decode_row(w, size) for w in precisions for size in sizes))
    sizes = _distinct(records, "size", model, PREFILL)
    rows = ([w, f"{n:,}", *rates(w, PREFILL, n)] for w in precisions for n in sizes)
    yield _table(["Weights", "Prompt", *kinds], rows)
    peaks = (r for r in records if (r.model, r.work) == (model, MEMORY))
    shown = (f"{r.kind} in {r.weights} {r.figures['bytes'] / 2**20:,.0f}" for r in peaks)
    yield f"Peak memory in MiB: {'; '.join(shown)}.\n"


def markdown(records: list[Record]) -> str:
    read, floats, integers = (
        _spread([record.figures[name] / 1e9 for record in records if record.work == work])
        for work, name in ((BANDWIDTH, "rate"), (ARITHMETIC, "floats"), (ARITHMETIC, "integers"))
    )
    parts = [
        f"Limits: {read} GB/s read, {floats} GFLOP/s in float32, {integers} GOP/s in int8.\n",
        _table(["Ours over HTTP", *_BYTES_PER_WEIGHT], ratios(records)),
    ]
    for model in dict.fromkeys(record.model for record in records):
        parts += [f"### {model}\n", *_model_tables(records, model)]
    return "\n".join(parts)


def plot(records: list[Record], path: Path) -> None:
    """Of the first model."""
    from matplotlib.figure import Figure

    model, figure = records[0].model, Figure(figsize=(9, 3.6), layout="constrained")
    panels = (SAMPLED, "streams", "Decoding"), (PREFILL, "tokens in the prompt", "Prefill")
    for axes, (work, label, title) in zip(figure.subplots(1, 2), panels, strict=True):
        sizes = _distinct(records, "size", model, work)
        for kind, name, colour in (
            (HTTP, "lwt-server over HTTP", "C0"),
            (PEER, f"{PEER}, no HTTP", "C1"),
        ):
            for weights, style in ("int8", "o-"), ("float16", "s--"):
                runs = [_values(records, model, weights, kind, work, size) for size in sizes]
                if all(runs):
                    places = range(len(runs))
                    axes.plot(
                        list(map(median, runs)), style, color=colour, label=f"{name}, {weights}"
                    )
                    lows, highs = list(map(min, runs)), list(map(max, runs))
                    axes.fill_between(places, lows, highs, color=colour, alpha=0.15, linewidth=0)
        axes.set_xticks(range(len(sizes)), [f"{size:,}" for size in sizes])
        axes.set(title=f"{title}, {model}", xlabel=label, ylabel="tokens a second", ylim=0)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})
