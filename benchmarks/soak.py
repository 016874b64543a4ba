"""Two owners on every route, with disconnects and bad requests. Fails on a 5xx or a leak."""

import asyncio
import contextlib
import random
import secrets
import statistics
import time
from collections import Counter
from typing import Annotated, Any

import httpx
import psutil
import typer

from benchmarks.launch import RunningServer, running_server

# After the first third of the run, by when the caches have filled.
MAX_GROWTH = 0.02
# Of a minute each, by default. A period's size is the median of its samples.
_PERIODS, _SAMPLES_PER_PERIOD = 30, 12
_WORDS = ("what", "is", "the", "capital", "of", "France", "name", "three", "é", "😊", "\n", "42")
_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "maxLength": 20}, "sure": {"type": "boolean"}},
    "required": ["answer", "sure"],
    "additionalProperties": False,
}
_BAD_BODIES = (b"", b"{", b"\xff", b'{"prompt": []}', b'{"messages": 1}', b'{"input": "\\ud800"}')
_ROUTES = ("completions", "chat/completions", "responses")


class Client:
    def __init__(self, http: httpx.AsyncClient, seed: int, outcomes: Counter[str]) -> None:
        self._http, self._random, self._outcomes = http, random.Random(seed), outcomes
        self._session = f"client-{seed}"
        self._response: str | None = None

    async def run(self, until: float) -> None:
        await self._call("POST", "/v1/sessions", json={"id": self._session})
        actions = self._one_off, self._turn, self._chain, self._copy, self._bad, self._look
        while time.monotonic() < until:
            await self._random.choices(actions, (8, 4, 3, 1, 2, 2))[0]()

    async def _one_off(self) -> None:
        route = self._random.choice(_ROUTES)
        extras: list[dict[str, Any]] = [{}, {"stop": "e"}, {"store": False}]
        if route != "responses":
            schema = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
            logprobs = 2 if route == "completions" else True
            extras += [{"n": 3}, {"response_format": schema}, {"logprobs": logprobs}]
        await self._generate(route, self._random.choice(extras))

    async def _turn(self) -> None:
        await self._generate(self._random.choice(_ROUTES[:2]), {"session": self._session})

    async def _chain(self) -> None:
        fields = {"input": self._text(), "previous_response_id": self._response}
        made = await self._call("POST", "/v1/responses", json=fields | {"max_output_tokens": 8})
        if self._response:
            await self._call("GET", f"/v1/responses/{self._response}")
            await self._call("DELETE", f"/v1/responses/{self._response}")
        self._response = made.json().get("id")

    async def _copy(self) -> None:
        path = f"/v1/sessions/{self._session}"
        exported = await self._call("GET", f"{path}/export")
        for copy in (
            await self._call("POST", "/v1/sessions/import", content=exported.content),
            await self._call("POST", f"{path}/fork"),
        ):
            await self._generate("completions", {"session": copy.json()["id"]})
            await self._call("DELETE", f"/v1/sessions/{copy.json()['id']}")

    async def _bad(self) -> None:
        route = self._random.choice([*_ROUTES, "sessions/import", "nowhere"])
        await self._call("POST", f"/v1/{route}", content=self._random.choice(_BAD_BODIES))

    async def _look(self) -> None:
        paths = "/health", "/metrics", "/v1/models", "/v1/sessions", "/tokenizer_info"
        await self._call("GET", self._random.choice(paths))
        tokens = await self._call("POST", "/tokenize", json={"prompt": self._text()})
        await self._call("POST", "/detokenize", content=tokens.content)

    async def _generate(self, route: str, fields: dict[str, Any]) -> None:
        text, length = self._text(), self._random.randint(1, 48)
        own: dict[str, Any] = {
            "completions": {"prompt": text, "max_tokens": length},
            "chat/completions": {
                "messages": [{"role": "user", "content": text}],
                "max_tokens": length,
            },
            "responses": {"input": text, "max_output_tokens": length},
        }
        body = own[route] | fields | {"stream": self._random.random() < 0.5}
        patience = self._random.random() / 2 if self._random.random() < 0.15 else None
        try:
            await asyncio.wait_for(self._call("POST", f"/v1/{route}", json=body), patience)
        except TimeoutError:
            self._outcomes["disconnects"] += 1

    async def _call(self, method: str, path: str, **content: Any) -> httpx.Response:
        response = await self._http.request(method, path, **content)
        self._outcomes[str(response.status_code)] += 1
        if b'"server_error"' in response.content:
            self._outcomes["server errors"] += 1
        return response

    def _text(self) -> str:
        return " ".join(self._random.choices(_WORDS, k=self._random.choice((3, 10, 100))))


def _resident_mib(server: RunningServer) -> list[float]:
    """Of the HTTP process, and then of all that it has started."""
    process, sizes = psutil.Process(server.process.pid), []
    for member in process, *process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes.append(member.memory_info().rss / 2**20)
    return sizes


def growth(sizes: list[float]) -> float:
    """From the period that ends the first third to the largest after it."""
    settled, *later = sizes[len(sizes) // 3 - 1 :]
    return max(later) / settled - 1


async def _soak(server: RunningServer, keys: list[str], clients: int, seconds: float) -> list[str]:
    outcomes, start, sizes = Counter[str](), time.monotonic(), []

    async def converse(seed: int) -> None:
        headers = {"Authorization": f"Bearer {keys[seed % len(keys)]}"}
        async with httpx.AsyncClient(
            base_url=server.url, headers=headers, timeout=120, verify=False
        ) as http:
            await Client(http, seed, outcomes).run(start + seconds)

    async with asyncio.TaskGroup() as tasks:
        for seed in range(clients):
            tasks.create_task(converse(seed))
        for period in range(_PERIODS):
            samples = []
            for sample in range(1, _SAMPLES_PER_PERIOD + 1):
                due = start + seconds * (period + sample / _SAMPLES_PER_PERIOD) / _PERIODS
                await asyncio.sleep(due - time.monotonic())
                samples.append(sum(each := _resident_mib(server)))
            sizes.append(statistics.median(samples))
            print(
                f"{time.monotonic() - start:4.0f} s: {sizes[-1]:.0f} MiB resident, now",
                [round(size) for size in each],
                dict(sorted(outcomes.items())),
                flush=True,
            )
    await asyncio.sleep(1)
    async with httpx.AsyncClient() as http:
        health = (await http.get(f"{server.url}/health")).json()
    print(f"Growth after the first {seconds / 3:.0f} s: {growth(sizes):.2%}")
    checks = {
        "A request got a server error.": outcomes["server errors"],
        "A slot is still taken.": health["running"] or health["waiting"],
        f"Memory grew by more than {MAX_GROWTH:.0%}.": growth(sizes) > MAX_GROWTH,
        "The log has a traceback.": "Traceback" in server.log,
    }
    return [fault for fault, is_found in checks.items() if is_found]


def main(
    clients: Annotated[int, typer.Option(min=1)] = 200,
    seconds: Annotated[float, typer.Option(min=1)] = 1800,
) -> None:
    keys = [secrets.token_hex(16) for _ in range(2)]
    # Budgets that fill early on, so that eviction runs for most of the time.
    budgets = "--cache-disk", "1GiB", "--response-disk", "4MB"
    with running_server(*budgets, LWT_API_KEYS=" ".join(keys)) as server:
        if faults := asyncio.run(_soak(server, keys, clients, seconds)):
            raise SystemExit("\n".join(faults))
    print("No server error, no slot left taken, and memory within its limit.")


if __name__ == "__main__":
    typer.run(main)
