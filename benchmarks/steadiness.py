"""What should not change with the load: a token's cost, the gaps between tokens, and memory."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import httpx
import psutil
import typer
from msgspec.structs import replace

from benchmarks.contenders import PROMPT_TOKENS, OverHttp, p99, peak_bytes
from benchmarks.launch import running_server
from benchmarks.load import PROMPT_VOCABULARY, Stream, run_all, seconds_for
from benchmarks.throughput import MODELS
from benchmarks.untrained import write_untrained
from lwt_engine.diagnostics.timing import new_prompt
from lwt_engine.diagnostics.untrained import LWT_80M
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.files import WEIGHTS_FILE
from lwt_engine.shared.settings import WeightFormat
from lwt_engine.step.sampler import BYTES_PER_TOKEN

TRIVIAL = replace(
    LWT_80M, vocab_size=1024, dim=16, layers=1, heads=1, head_dim=16, banks=1, expert_dim=8
)
LONG_PROMPT = 4096
MEMORY_SLOTS = 32
MIB = 1 << 20
FLOOD_VOCABULARY = 4096
FLOOD_SETTLING_SECONDS = 3


class Flood(NamedTuple):
    requests: int
    choices: int
    prompt_tokens: int

    def __str__(self) -> str:
        return f"{self.requests} prompts of {self.prompt_tokens:,} tokens with n = {self.choices}"


FLOODS = (
    Flood(requests=16, choices=128, prompt_tokens=16),
    Flood(requests=4, choices=1, prompt_tokens=2_000_000),
    Flood(requests=128, choices=1, prompt_tokens=4000),
)


def flat_cost(url: str) -> str:
    def session(tokens: int) -> dict[str, str]:
        fields = {"session": httpx.post(f"{url}/v1/sessions").json()["id"]}
        seconds_for(url, [fields], tokens, 1)
        return fields

    def gap(fields: dict[str, str]) -> float:
        run_all(url, [stream := Stream.of(fields, 1, 64)])
        return 1000 * median(stream.seconds_per_token)

    sessions = session(512), session(100_000)
    short, long = map(median, zip(*([*map(gap, sessions)] for _ in range(7)), strict=True))
    return f"a token after 512: {short:.2f} ms; after 100,000: {long:.2f} ms ({long / short:.2f}x)"


def beside_a_long_prompt(url: str, streams: int) -> str:
    """The replies' gaps while the prompt is read, against their median with no prompt."""
    run_all(url, quiet := [Stream.of({}, PROMPT_TOKENS, 128) for _ in range(streams)])
    usual = median(gap for stream in quiet for gap in stream.seconds_per_token)
    replies = [Stream.of({}, PROMPT_TOKENS, 200 + 800 // streams) for _ in range(streams)]
    reader = Stream.of(
        {}, LONG_PROMPT, 1, delay=quiet[0].arrivals[len(quiet[0].arrivals) // 3] - quiet[0].started
    )
    run_all(url, [*replies, reader])
    spans = (span for reply in replies for span in pairwise(reply.arrivals))
    worst = p99([b - a for a, b in spans if reader.started < b <= reader.arrivals[0]])
    return (
        f"{streams} replies: median gap {1000 * usual:.1f} ms; beside a prompt p99 "
        f"{1000 * worst:.1f} ms ({worst / usual:.2f}x), which is read at "
        f"{LONG_PROMPT / reader.to_first_token:,.0f} tokens/s"
    )


def _short_prompts(folder: Path, streams: int, tokens: int) -> list[Stream]:
    vocabulary = min(read_config(folder).vocab_size, PROMPT_VOCABULARY)
    prompts = (new_prompt(vocabulary, PROMPT_TOKENS) for _ in range(streams))
    return [Stream.of({"prompt": prompt}, 0, tokens) for prompt in prompts]


def memory(folder: Path, trivial: Path, weights: WeightFormat) -> str:
    """Snapshots are off, as they have a budget of their own."""

    def peak(model: Path) -> int:
        flags = "--weights", weights, "--slots", str(MEMORY_SLOTS), "--cache-memory", "0"
        with running_server(model, "--device", "cpu", *flags) as server:
            run_all(server.url, _short_prompts(model, MEMORY_SLOTS, 32))
            return peak_bytes(server.process.pid)

    config, libraries, used = read_config(folder), peak(trivial), peak(folder)
    matrices = (folder / WEIGHTS_FILE).stat().st_size // (2 if weights == "int8" else 1)
    pool = (MEMORY_SLOTS + 1) * (config.state_bytes + BYTES_PER_TOKEN * config.vocab_size)
    return (
        f"peak {used // MIB} MiB, against weights {matrices // MIB} + pool {pool // MIB} + "
        f"libraries {libraries // MIB} ({used / (matrices + pool + libraries):.2f}x)"
    )


def http_side(trivial: Path) -> Iterator[str]:
    """Each token is an event. The client and the engine share the cores with the HTTP process."""
    with running_server(trivial, "--device", "cpu", "--threads", "1") as server:
        process = psutil.Process(server.process.pid)
        for streams, tokens in (1, 8000), (32, 2000), (256, 250):
            runs = []
            for _ in range(5):
                load, busy = _short_prompts(trivial, streams, tokens), sum(process.cpu_times()[:2])
                seconds = run_all(server.url, load)
                busy = sum(process.cpu_times()[:2]) - busy
                runs.append([streams * tokens / amount for amount in (seconds, busy)])
            rate, per_core = map(median, zip(*runs, strict=True))
            yield f"{streams} streams: {rate:,.0f} tokens/s; {per_core:,.0f} in a second of HTTP"


def beside_a_flood(model: Path, weights: WeightFormat) -> Iterator[str]:
    """A second owner's wait for its first token, while the first keeps the engine full."""
    flags = "--device", "cpu", "--weights", weights
    with running_server(model, *flags, LWT_API_KEYS="flooding waiting") as server:

        def first_token() -> float:
            body = {"prompt": new_prompt(FLOOD_VOCABULARY, PROMPT_TOKENS), "max_tokens": 1}
            response = httpx.post(url, json=body, headers=_key("waiting"), timeout=600)
            return response.raise_for_status().elapsed.total_seconds()

        url = f"{server.url}/v1/completions"
        for flood in FLOODS:
            with _flooding(server.url, flood):
                time.sleep(FLOOD_SETTLING_SECONDS)
                waits = [1000 * first_token() for _ in range(9)]
            yield f"{flood}: first token in {median(waits):.0f} ms, at worst {max(waits):.0f}"
            while httpx.get(f"{server.url}/health").json()["running"]:
                time.sleep(0.1)


@contextmanager
def _flooding(url: str, flood: Flood) -> Iterator[None]:
    """Its replies are not read, so that the client takes nothing from the server's cores."""
    with (
        httpx.Client(headers=_key("flooding"), limits=httpx.Limits()) as client,
        ExitStack() as open_,
    ):
        for _ in range(flood.requests):
            prompt = new_prompt(FLOOD_VOCABULARY, flood.prompt_tokens)
            body = {"prompt": prompt, "n": flood.choices, "max_tokens": 2048, "ignore_eos": True}
            stream = client.stream(
                "POST", f"{url}/v1/completions", json=body | {"stream": True}, timeout=600
            )
            open_.enter_context(stream).raise_for_status()
        yield


def _key(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


PARTS = "http", "context", "gaps", "memory", "flood"


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None,
    weights: WeightFormat = "float16",
) -> None:
    """Run it on an otherwise idle machine."""
    if unknown := set(parts := parts or list(PARTS)) - set(PARTS):
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as scratch:
        trivial = write_untrained(Path(scratch, "trivial"), TRIVIAL)
        for line in http_side(trivial) if "http" in parts else ():
            print("Trivial model,", line)
        if "flood" in parts:
            large = write_untrained(Path(scratch, "flooded"), LWT_80M)
            for name, model in {"lwt-nano": Path("lwt-nano"), "LWT-80M": large}.items():
                for line in beside_a_flood(model, weights):
                    print(f"{name},", line)
        for name, config in MODELS.items() if set(parts) - {"http", "flood"} else ():
            folder = write_untrained(Path(scratch, name), config)
            with running_server(folder, "--device", "cpu", "--weights", weights) as server:
                OverHttp(server.url, server.process.pid).warm_up(33)
                if "context" in parts:
                    print(f"{name},", flat_cost(server.url))
                for streams in (1, 4, 32) if "gaps" in parts else ():
                    print(f"{name},", beside_a_long_prompt(server.url, streams))
            if "memory" in parts:
                print(f"{name},", memory(folder, trivial, weights))


if __name__ == "__main__":
    typer.run(main)
