"""Tokens a second, beside this machine's limits, plain torch and llama.cpp, all in one run."""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Annotated, NamedTuple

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
from benchmarks.load import PROMPT_VOCABULARY
from benchmarks.report import Record
from benchmarks.untrained import write_untrained
from benchmarks.worker import ENGINE, LIMITS, PEER, PLAIN
from lwt_engine.diagnostics.timing import new_prompt
from lwt_engine.diagnostics.untrained import LWT_80M, MAMBA2_130M, QWEN3_5_0_8B
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.settings import WeightFormat

MODELS = {report.MAMBA: MAMBA2_130M, report.LWT: LWT_80M}
"""Those that are timed by default."""
_ALL_MODELS = MODELS | {report.QWEN: QWEN3_5_0_8B}
PRECISIONS: tuple[WeightFormat, ...] = "float16", "int8"
# Plain torch reads a prompt a token at a time.
_LONGEST_PLAIN_PROMPT = 256
# More than a page.
_CHECKED_TOKENS = 100
# Between our log-probabilities and llama.cpp's, on average. Unrelated models are about 1.1 apart.
# Through 24 untrained layers, each side's rounding to 8 bits moves them by about 0.15.
_MAX_DIFFERENCE = {"float16": 0.02, "int8": 0.6}

Entrants = dict[tuple[str, str], Contender]
"""By precision and kind."""


class Plan(NamedTuple):
    precisions: list[WeightFormat]
    streams: list[int]
    prompts: list[int]
    repeats: int
    headline_only: bool = False


def _enter(stack: ExitStack, model: str, folder: Path, plan: Plan) -> Entrants:
    entrants: Entrants = {}
    for weights in plan.precisions:
        entrants[weights, HTTP] = ours = stack.enter_context(over_http(folder, weights))
        if not plan.headline_only:
            entrants[weights, ENGINE] = stack.enter_context(worker(ENGINE, folder, weights))
        if model in report.WITH_PEER and find_spec("llama_cpp"):
            from benchmarks.gguf_files import write_gguf

            peer = stack.enter_context(worker(PEER, write_gguf(folder, weights)))
            check_same_model(ours, peer, weights)
            entrants[weights, PEER] = peer
    if model == report.LWT and not plan.headline_only:
        entrants["float32", PLAIN] = stack.enter_context(worker(PLAIN, folder))
    return entrants


def check_same_model(ours: OverHttp, peer: Worker, weights: WeightFormat) -> None:
    prompt = new_prompt(PROMPT_VOCABULARY, _CHECKED_TOKENS)
    body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
    (choice,) = httpx.post(f"{ours.url}/v1/completions", json=body, timeout=60).json()["choices"]
    pairs = zip(
        choice["logprobs"]["token_logprobs"][1:], peer.call("logprobs", prompt), strict=True
    )
    difference = mean(abs(a - b) for a, b in pairs)
    print(f"{weights}: log-probabilities are {difference:.4f} from {PEER}'s", file=sys.stderr)
    if not difference <= _MAX_DIFFERENCE[weights]:
        raise SystemExit("llama.cpp does not compute the same model.")


def _race(model: str, entrants: Entrants, machine: Worker, plan: Plan) -> list[Record]:
    """The contenders take turns, so that a drift in the machine's speed falls on all."""
    floats, integers = machine.call("operations")
    records = [
        Record(model, "", "", report.ARITHMETIC, 0, {"floats": floats, "integers": integers})
    ]

    def time_each(work: str, size: int, run: Callable[[Contender], Figures], *but: str) -> None:
        print(f"{model}: {work}, {size}", file=sys.stderr)
        is_brief = size <= (256 if work == report.PREFILL else 1)
        for _ in range(plan.repeats * (3 if is_brief else 1)):
            for (weights, kind), contender in entrants.items():
                if (kind, work, size) == (HTTP, report.SAMPLED, 1):
                    bandwidth = {"rate": machine.call("bytes_read")}
                    records.append(Record(model, weights, "", report.BANDWIDTH, 0, bandwidth))
                if kind not in but:
                    records.append(Record(model, weights, kind, work, size, run(contender)))

    for contender in entrants.values():
        # This also fills the snapshot cache, and touches the memory of the slots that are used.
        contender.warm_up(max(plan.streams))
    for count in plan.streams:
        time_each(report.SAMPLED, count, lambda c: c.decode(count, 1))  # noqa: B023
        if not plan.headline_only:
            time_each(report.GREEDY, count, lambda c: c.decode(count, 0), PEER, PLAIN)  # noqa: B023
    for length in plan.prompts:
        too_slow = (PLAIN,) if length > _LONGEST_PLAIN_PROMPT else ()
        time_each(report.PREFILL, length, lambda c: c.prefill(length), *too_slow)  # noqa: B023
    for (weights, kind), contender in entrants.items():
        peak: Figures = {"bytes": peak_bytes(contender.pid)}
        records.append(Record(model, weights, kind, report.MEMORY, max(plan.streams), peak))
    return records


def measure(model: str, config: ModelConfig, plan: Plan) -> list[Record]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        entrants = _enter(stack, model, write_untrained(Path(scratch, model), config), plan)
        return _race(model, entrants, stack.enter_context(worker(LIMITS)), plan)


def main(
    model: Annotated[list[str], Option(help=f"Repeatable: {', '.join(_ALL_MODELS)}.")] = [*MODELS],  # noqa: B006
    weights: Annotated[list[str], Option(help="Repeatable.")] = [*PRECISIONS],  # noqa: B006
    streams: Annotated[list[int], Option(min=1, max=128, help="Repeatable.")] = [1, 4, 16, 32, 128],  # noqa: B006
    prompt: Annotated[list[int], Option(min=1, help="Repeatable.")] = [16, 256, 2048, 32768],  # noqa: B006
    repeats: Annotated[int, Option(min=1)] = 3,
    headline_only: Annotated[
        bool, Option(help="Leave out our bare engine, plain torch and greedy decoding.")
    ] = False,
    out: Annotated[Path, Option(help="For the raw figures and the plot.")] = Path("build/bench"),
) -> None:
    """Print medians and ranges as Markdown. Run it on an otherwise idle machine."""
    for given, known in (model, tuple(_ALL_MODELS)), (weights, PRECISIONS):
        if unknown := set(given) - set(known):
            raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(known)}.")
    plan = Plan([w for w in PRECISIONS if w in weights], streams, prompt, repeats, headline_only)
    records = [record for name in model for record in measure(name, _ALL_MODELS[name], plan)]
    out.mkdir(parents=True, exist_ok=True)
    (out / "records.json").write_text(json.dumps(records))
    print(report.markdown(records))
    report.plot(records, out / "throughput.svg")


if __name__ == "__main__":
    typer.run(main)
