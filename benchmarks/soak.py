"""Many clients on every route, with disconnects and bad requests. Fails on a 5xx or a leak."""

import asyncio
import random
import time
from collections import Counter
from typing import Annotated, Any

import httpx
import psutil
import typer

from benchmarks.launch import RunningServer, running_server

# From the end of the first third, when the caches have filled, to the end of the run.
MAX_GROWTH = 1.05
_REPORTS = 10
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


async def _soak(server: RunningServer, clients: int, seconds: float) -> list[str]:
    outcomes, until = Counter[str](), time.monotonic() + seconds
    process, sizes = psutil.Process(server.process.pid), []

    async def converse(seed: int) -> None:
        # Below the server's five seconds, or it could close a connection as a request sets out.
        limits = httpx.Limits(keepalive_expiry=1)
        async with httpx.AsyncClient(
            base_url=server.url, timeout=120, limits=limits, verify=False
        ) as http:
            await Client(http, seed, outcomes).run(until)

    async with asyncio.TaskGroup() as tasks:
        for seed in range(clients):
            tasks.create_task(converse(seed))
        for _ in range(_REPORTS):
            await asyncio.sleep(seconds / _REPORTS)
            each = [p.memory_info().rss >> 20 for p in (process, *process.children())]
            sizes.append(sum(each))
            print(f"resident MiB {each}, {dict(sorted(outcomes.items()))}", flush=True)
    await asyncio.sleep(1)
    async with httpx.AsyncClient() as http:
        health = (await http.get(f"{server.url}/health")).json()
    checks = {
        "A request got a server error.": outcomes["server errors"],
        "A slot is still taken.": health["running"] or health["waiting"],
        "Memory grew.": sizes[-1] > MAX_GROWTH * sizes[_REPORTS // 3],
        "The log has a traceback.": "Traceback" in server.log,
    }
    return [fault for fault, is_found in checks.items() if is_found]


def main(
    clients: Annotated[int, typer.Option(min=1)] = 200,
    seconds: Annotated[float, typer.Option(min=1)] = 600,
) -> None:
    with running_server("--cache-disk", "1GiB") as server:
        if faults := asyncio.run(_soak(server, clients, seconds)):
            raise SystemExit("\n".join(faults))
    print("No server error, no slot left taken, and memory within its limit.")


if __name__ == "__main__":
    typer.run(main)
