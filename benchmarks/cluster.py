"""What the hop through Ray costs, and how many turns find their state in place."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.launch import RunningServer, replica_processes, running_server
from benchmarks.load import Fields, seconds_for, seconds_to_first_token
from benchmarks.postgres import require_isolation, running_postgres
from benchmarks.untrained import write_untrained
from lwt_engine.diagnostics.timing import new_prompt
from lwt_engine.diagnostics.untrained import LWT_80M

TURN_TOKENS = 16
SESSIONS = 48


def _sessions(url: str, count: int) -> list[Fields]:
    return [{"session": httpx.post(f"{url}/v1/sessions").json()["id"]} for _ in range(count)]


def _print_medians(
    label: str, urls: list[str], measure: Callable[[str], float], repeats: int
) -> None:
    """The servers take turns, so that a drift in the machine's speed touches all alike."""
    _, *rounds = ([measure(url) for url in urls] for _ in range(1 + repeats))
    print(f"| {label} |", *(f"{median(column):,.1f} |" for column in zip(*rounds, strict=True)))


def hop(model: Path, store: Callable[[], str]) -> None:
    setups = {
        "One server": [],
        "One server, PostgreSQL": ["--store", store()],
        "One replica, PostgreSQL": ["--store", store(), "--replicas", "1"],
    }
    with ExitStack() as stack:
        urls = [stack.enter_context(running_server(model, *flags)).url for flags in setups.values()]
        sessions = {url: _sessions(url, 32) for url in urls}
        for url in urls:
            seconds_for(url, [{}] * 100, TURN_TOKENS, 2)

        def first_token(url: str) -> float:
            time.sleep(0.1)
            return 1000 * seconds_to_first_token(url, sessions[url][0], TURN_TOKENS, 8)

        def rate(count: int, tokens: int, has_sessions: bool = False) -> Callable[[str], float]:
            def measure(url: str) -> float:
                load = sessions[url][:count] if has_sessions else [{}] * count
                seconds = sum(seconds_for(url, load, TURN_TOKENS, tokens) for _ in range(2))
                # Until the snapshots are stored, which would slow the next server.
                if has_sessions:
                    time.sleep(4)
                return 2 * count * tokens / seconds

            return measure

        print("| |", *(f"{name} |" for name in setups), "\n|---|---|---|---|")
        _print_medians("First token of a turn, ms", urls, first_token, 30)
        _print_medians("1 stream, tokens/s", urls, rate(1, 128), 7)
        _print_medians("32 streams, tokens/s", urls, rate(32, 64), 3)
        _print_medians("32 sessions' turns, tokens/s", urls, rate(32, 64, has_sessions=True), 3)


def _hit_rate(server: RunningServer, sessions: list[Fields]) -> float:
    """With no snapshots in the store, a turn that has cached tokens found them in its replica."""

    def is_hit(session: Fields) -> bool:
        body = session | {"prompt": new_prompt(1000, TURN_TOKENS), "max_tokens": 4}
        usage = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["usage"]
        return bool(usage["prompt_tokens_details"]["cached_tokens"] > 0)

    return sum(map(is_hit, sessions)) / len(sessions)


def affinity(model: Path, store: str) -> None:
    with running_server(model, "--store", store, "--replicas", "2", "--cache-disk", "0") as server:
        sessions = _sessions(server.url, SESSIONS)
        _, *shares = (_hit_rate(server, sessions) for _ in range(6))
        print(f"In place, over {5 * SESSIONS} turns on two replicas: {sum(shares) / 5:.1%}")
        victim, started = replica_processes(server)[0], time.perf_counter()
        victim.kill()
        psutil.wait_procs([victim])
        while httpx.get(f"{server.url}/health").json().get("replicas") != 2:
            time.sleep(0.2)
        print(f"A killed replica is replaced in {time.perf_counter() - started:.0f} s")
        for turn in "first", "second":
            print(f"In place, the {turn} turn after: {_hit_rate(server, sessions):.1%}")


def main() -> None:
    require_isolation()
    with tempfile.TemporaryDirectory() as scratch, running_postgres() as postgres:
        model = write_untrained(Path(scratch, "lwt-80m"), LWT_80M)
        hop(model, postgres.new_database)
        affinity(model, postgres.new_database())


if __name__ == "__main__":
    main()
