"""What sessions and snapshots cost over HTTP: at LWT-80M's shape, and an agent at Qwen3.5's."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import httpx
import psutil
import typer

from benchmarks import agent_loop
from benchmarks.launch import running_server
from benchmarks.load import Fields, seconds_for, seconds_to_first_token
from benchmarks.untrained import write_untrained
from lwt_engine.diagnostics.untrained import LWT_80M, QWEN3_5_0_8B
from lwt_server.store.sqlite import FILE_NAME

TURN_TOKENS = 16
IDLE_SESSIONS = 10_000
MIB = 1 << 20


class Bench:
    def __init__(self, model: Path, data_dir: Path) -> None:
        self._model, self._data_dir = model, data_dir

    @contextmanager
    def serving(self, *flags: str) -> Iterator[None]:
        with (
            running_server(self._model, "--data-dir", self._data_dir, *flags) as server,
            httpx.Client(base_url=server.url, timeout=600) as self._http,
        ):
            self._url, self._process = server.url, psutil.Process(server.process.pid)
            yield

    def long_sessions(self) -> None:
        with self.serving():
            short, long = self._session(100), self._session(100_000)
            first_tokens = [partial(self._first_token, session) for session in (short, long)]
            _compare("first token: 100 tokens, then 100,000", *first_tokens, repeats=30)

    def from_disk(self) -> None:
        with self.serving():
            sessions = [self._session(100) for _ in range(21)]
        with self.serving():
            warm, cold = sessions.pop(), iter(sessions)
            self._first_token(warm)

            def from_disk() -> float:
                with (self._data_dir / FILE_NAME).open() as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                return self._first_token(next(cold))

            in_memory = partial(self._first_token, warm)
            _compare("first token: from memory, then from disk", in_memory, from_disk, repeats=19)

    def operations(self) -> None:
        with self.serving():
            path = f"/v1/sessions/{self._session(10_000)['session']}"
            exported = self._http.get(f"{path}/export").content
            calls: dict[str, Callable[[], httpx.Response]] = {
                "create": lambda: self._http.post("/v1/sessions"),
                "fork": lambda: self._http.post(f"{path}/fork"),
                "export": lambda: self._http.get(f"{path}/export"),
                "import": lambda: self._http.post("/v1/sessions/import", content=exported),
            }
            for name, call in calls.items():
                seconds = [call().raise_for_status().elapsed.total_seconds() for _ in range(15)]
                print(f"{f'{name}, 10,000 tokens':<56}{_spread(seconds)}")

    def one_offs(self) -> None:
        with self.serving():
            # Until the cache is full, and its memory has been touched once.
            seconds_for(self._url, [{}] * 100, TURN_TOKENS, 2)
            for streams, tokens, repeats in ((1, 256, 15), (1, 32, 60), (32, 256, 7), (32, 32, 15)):
                runs = [
                    partial(seconds_for, self._url, [fields] * streams, TURN_TOKENS, tokens)
                    for fields in ({"cache_prompt": False}, {})
                ]
                label = f"{streams} x {tokens} tokens: no snapshots, then one-offs"
                _compare(label, *runs, repeats=repeats)

    def turns_under_load(self) -> None:
        with self.serving():
            sessions = [self._session(TURN_TOKENS) for _ in range(32)]
            loads: dict[str, list[Fields]] = {"one-offs": [{}] * 32, "turns": sessions}
            for label, load in loads.items():
                _, *seconds = (seconds_for(self._url, load, TURN_TOKENS, 256) for _ in range(6))
                print(f"{f'32 x 256 tokens, back to back: {label}':<56}{_spread(seconds)}")

    def idle_sessions(self) -> None:
        with self.serving("--cache-disk", "1GiB"):
            for made in range(25, IDLE_SESSIONS + 1, 25):
                seconds_for(self._url, [self._session(0) for _ in range(25)], TURN_TOKENS, 1)
                if made in (25, 1000, IDLE_SESSIONS):
                    processes = self._process, *self._process.children()
                    resident = sum(process.memory_info().rss for process in processes)
                    held = self._http.get("/health").json()["snapshot_bytes"]
                    tiers = ", ".join(f"{tier} {size // MIB}" for tier, size in held.items())
                    print(f"{made} sessions, MiB: resident {resident // MIB}; snapshots {tiers}")

    def _session(self, tokens: int) -> Fields:
        fields = {"session": self._http.post("/v1/sessions").json()["id"]}
        if tokens:
            seconds_for(self._url, [fields], tokens, 1)
        return fields

    def _first_token(self, session: Fields) -> float:
        # A quiet server: the last turn's snapshot has been stored by then.
        time.sleep(1.3)
        return seconds_to_first_token(self._url, session, TURN_TOKENS, 8)


def _compare(label: str, *measures: Callable[[], float], repeats: int) -> None:
    """In turns, so that a drift in the machine's speed falls on both."""
    _, *rounds = ([measure() for measure in measures] for _ in range(1 + repeats))
    first, second = zip(*rounds, strict=True)
    ratio = statistics.median(b / a for a, b in rounds)
    print(f"{label:<56}{_spread(list(first))}  {_spread(list(second))}  ratio {ratio:.3f}")


def _spread(seconds: list[float]) -> str:
    low, median, high = (1000 * value for value in statistics.quantiles(seconds))
    return f"{median:7.1f} ms ({low:.1f} to {high:.1f})"


PARTS = (
    "long_sessions",
    "from_disk",
    "operations",
    "one_offs",
    "turns_under_load",
    "idle_sessions",
    "agent_loop",
)


def main(parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None) -> None:
    """Print medians and quartiles. Run it on an otherwise idle machine."""
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(PARTS)}.")
    # Beside the project, since the system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as scratch:
        model = Path(scratch, "lwt-80m")
        for part in parts or PARTS:
            if part == "agent_loop":
                agent_loop.run(Path(scratch), QWEN3_5_0_8B, "--weights", "int8")
                continue
            if not model.exists():
                write_untrained(model, LWT_80M)
            with tempfile.TemporaryDirectory(dir=scratch) as data_dir:
                getattr(Bench(model, Path(data_dir)), part)()


if __name__ == "__main__":
    typer.run(main)
