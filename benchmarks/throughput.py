"""Tokens a second, beside this machine's limits, plain torch and llama.cpp, all in one run."""

import json
import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import httpx
import typer
from typer import Option

from benchmarks import report
from benchmarks.contenders import (
    HTTP,
    Contender,
    Figures,
    OverHttp,
    Worker,
    over_http,
    peak_bytes,
    worker,
)
from benchmarks.report import Record
from benchmarks.untrained import write_untrained
from benchmarks.worker import ENGINE, LIMITS, PEER, PLAIN
from lwt_engine.diagnostics.timing import new_prompt
from lwt_engine.diagnostics.untrained import LWT_80M, MAMBA2_130M
from lwt_engine.shared.settings import WeightFormat

MODELS = {report.MAMBA: MAMBA2_130M, report.LWT: LWT_80M}
PRECISIONS: tuple[WeightFormat, ...] = "float16", "int8"
_SAMPLINGS = {report.SAMPLED: 1.0, report.GREEDY: 0.0}
# Plain torch reads a prompt a token at a time.
_LONGEST_PLAIN_PROMPT = 256

Entrants = dict[tuple[str, str], Contender]
"""By precision and kind."""


def _enter(stack: ExitStack, model: str, folder: Path) -> Entrants:
    entrants: Entrants = {}
    for weights in PRECISIONS:
        entrants[weights, HTTP] = stack.enter_context(over_http(folder, weights))
        entrants[weights, ENGINE] = stack.enter_context(worker(ENGINE, folder, weights))
        if model == report.MAMBA and find_spec("llama_cpp"):
            from benchmarks.llama import write_gguf

            entrants[weights, PEER] = stack.enter_context(worker(PEER, write_gguf(folder, weights)))
    if model == report.LWT:
        entrants["float32", PLAIN] = stack.enter_context(worker(PLAIN, folder))
    return entrants


def _check_same_model(ours: Contender, peer: Contender) -> None:
    assert isinstance(ours, OverHttp)
    assert isinstance(peer, Worker)
    prompt = new_prompt(MAMBA2_130M.vocab_size, 32)
    body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
    (choice,) = httpx.post(f"{ours.url}/v1/completions", json=body).json()["choices"]
    theirs = peer.call("logprobs", prompt[:-1])[prompt[-1]]
    if not math.isclose(choice["logprobs"]["token_logprobs"][-1], theirs, abs_tol=0.05):
        raise SystemExit("llama.cpp does not compute the same model.")


def _race(
    model: str,
    entrants: Entrants,
    machine: Worker,
    sizes: tuple[list[int], list[int]],
    repeats: int,
) -> list[Record]:
    """The contenders take turns, so that a drift in the machine's speed falls on all."""
    (streams, prompts), (floats, integers) = sizes, machine.call("operations")
    records = [
        Record(model, "", "", report.ARITHMETIC, 0, {"floats": floats, "integers": integers})
    ]

    def time_each(work: str, size: int, run: Callable[[Contender], Figures], *but: str) -> None:
        print(f"{model}: {work}, {size}", file=sys.stderr)
        is_brief = size <= (256 if work == report.PREFILL else 1)
        for _ in range(repeats * (3 if is_brief else 1)):
            for (weights, kind), contender in entrants.items():
                if (kind, work, size) == (HTTP, report.SAMPLED, 1):
                    bandwidth = {"rate": machine.call("bytes_read")}
                    records.append(Record(model, weights, "", report.BANDWIDTH, 0, bandwidth))
                if kind not in but:
                    records.append(Record(model, weights, kind, work, size, run(contender)))

    for contender in entrants.values():
        # This also fills the snapshot cache, and touches the memory of the slots that are used.
        contender.warm_up(max(streams))
    for count in streams:
        for work, temperature in _SAMPLINGS.items():
            others = (PEER, PLAIN) if work == report.GREEDY else ()
            time_each(work, count, lambda c: c.decode(count, temperature), *others)  # noqa: B023
    for length in prompts:
        too_slow = (PLAIN,) * (length > _LONGEST_PLAIN_PROMPT)
        time_each(report.PREFILL, length, lambda c: c.prefill(length), *too_slow)  # noqa: B023
    for (weights, kind), contender in entrants.items():
        peak: Figures = {"bytes": peak_bytes(contender.pid)}
        records.append(Record(model, weights, kind, report.MEMORY, max(streams), peak))
    return records


def main(
    model: Annotated[list[str], Option(help="Repeatable.")] = list(MODELS),  # noqa: B006
    streams: Annotated[list[int], Option(min=1, max=128, help="Repeatable.")] = [1, 4, 16, 32, 128],  # noqa: B006
    prompt: Annotated[list[int], Option(min=1, help="Repeatable.")] = [16, 256, 2048, 32768],  # noqa: B006
    repeats: Annotated[int, Option(min=1)] = 3,
    out: Annotated[Path, Option(help="For the raw figures and the plot.")] = Path("build/bench"),
) -> None:
    """Print medians and ranges as Markdown. Run it on an otherwise idle machine."""
    if unknown := set(model) - MODELS.keys():
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(MODELS)}.")
    records: list[Record] = []
    for name in model:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            entrants = _enter(stack, name, write_untrained(Path(scratch, name), MODELS[name]))
            if peer := entrants.get(("float16", PEER)):
                _check_same_model(entrants["float16", HTTP], peer)
            machine = stack.enter_context(worker(LIMITS))
            records += _race(name, entrants, machine, (streams, prompt), repeats)
    out.mkdir(parents=True, exist_ok=True)
    (out / "records.json").write_text(json.dumps(records))
    print(report.markdown(records))
    report.plot(records, out / "throughput.svg")


if __name__ == "__main__":
    typer.run(main)
