"""What `make bench` times. All stay loaded, so that their runs can take turns."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.launch import running_server
from benchmarks.load import Stream, run_all, seconds_for, seconds_to_first_token
from benchmarks.worker import PEER, PLAIN, POOL_BYTES, SLOTS
from lwt_engine.shared.settings import WeightFormat
from lwt_server.engine_link.process import engine_environment

PROMPT_TOKENS = 16
_WARM_UP_REQUESTS = 100
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
HTTP = "over HTTP"

Figures = dict[str, float]
"""`rate` in tokens a second, and over HTTP `first` and `p99` in seconds. llama.cpp's prefill
also has the `streams` that its tokens were divided among."""


def reply_tokens(streams: int) -> int:
    return 256 if streams <= 32 else 128


def peak_bytes(pid: int) -> int:
    """Of a process and its children."""
    pids = pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))
    reports = (Path(f"/proc/{each}/status").read_text() for each in pids)
    return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", report)[0]) for report in reports)


def p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


@dataclass
class OverHttp:
    url: str
    pid: int

    def warm_up(self, streams: int) -> None:
        for _ in range(_WARM_UP_REQUESTS // streams + 1):
            seconds_for(self.url, [{}] * streams, 2, 2)

    def decode(self, streams: int, temperature: float) -> Figures:
        """From the first connection to the last event, prompts included."""
        tokens = reply_tokens(streams)
        load = [
            Stream.of({"temperature": temperature}, PROMPT_TOKENS, tokens) for _ in range(streams)
        ]
        return {
            "rate": streams * tokens / run_all(self.url, load),
            "first": statistics.median(stream.to_first_token for stream in load),
            "p99": p99([gap for stream in load for gap in stream.gaps]),
        }

    def prefill(self, tokens: int) -> Figures:
        return {"rate": tokens / seconds_to_first_token(self.url, {}, tokens, 1)}


class Worker:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log, self.pid = process, log, process.pid

    def call(self, *request: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"A contender failed:\n{self._log.read_text()[-2000:]}")
        return json.loads(answer)

    def warm_up(self, streams: int) -> None:
        self.call("decode", streams, 1, 1)

    def decode(self, streams: int, temperature: float) -> Figures:
        """Only the decoding steps."""
        return {"rate": self.call("decode", streams, max(4, min(64, 512 // streams)), temperature)}

    def prefill(self, tokens: int) -> Figures:
        figures: Figures = self.call("prefill", tokens)
        return figures


Contender = OverHttp | Worker


@contextmanager
def worker(kind: str, path: Path = Path(), weights: WeightFormat = "float16") -> Iterator[Worker]:
    command = [sys.executable, "-m", "benchmarks.worker", kind, str(path), weights]
    # The others keep OpenMP's default of spinning, which suits them best.
    variables = os.environ | _HUGE_PAGES if kind in (PEER, PLAIN) else engine_environment()
    pipe = subprocess.PIPE
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=variables, text=True
        ) as process,
    ):
        yield Worker(process, Path(log.name))


@contextmanager
def over_http(folder: Path, weights: WeightFormat) -> Iterator[OverHttp]:
    flags = "--device", "cpu", "--weights", weights, "--slots", str(SLOTS)
    with running_server(folder, *flags, "--pool-memory", f"{POOL_BYTES >> 30}GiB") as server:
        yield OverHttp(server.url, server.process.pid)
