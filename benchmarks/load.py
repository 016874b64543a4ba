"""Streamed completions over bare sockets, since the client shares the server's cores."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, cast
from urllib.parse import urlsplit

import uvloop

from lwt_engine.diagnostics.timing import new_prompt

Fields = dict[str, Any]

PROMPT_VOCABULARY = 32768
_STREAMED = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Stream(asyncio.Protocol):
    """One request. Its times are `perf_counter`'s."""

    body: Fields
    delay: float = 0
    started: float = 0
    arrivals: list[float] = field(default_factory=list)
    """Of each piece of the reply that holds any text."""
    counts: list[int] = field(default_factory=list)
    """How many events each holds."""

    @classmethod
    def of(cls, fields: Fields, prompt_tokens: int, max_tokens: int, delay: float = 0) -> "Stream":
        prompt = new_prompt(PROMPT_VOCABULARY, prompt_tokens)
        return cls(_STREAMED | {"prompt": prompt, "max_tokens": max_tokens} | fields, delay)

    @property
    def to_first_token(self) -> float:
        return self.arrivals[0] - self.started

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def seconds_per_token(self) -> list[float]:
        """Tokens that come together share the wait."""
        return [gap / count for gap, count in zip(self.gaps, self.counts[1:], strict=True)]

    async def run(self, url: str) -> None:
        address, body, loop = urlsplit(url), json.dumps(self.body), asyncio.get_running_loop()
        await asyncio.sleep(self.delay)
        self._closed, self._tail, self.started = loop.create_future(), b"", time.perf_counter()
        transport, _ = await loop.create_connection(
            lambda: self, cast(str, address.hostname), cast(int, address.port)
        )
        transport.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        await self._closed
        if f'"completion_tokens":{self.body["max_tokens"]},'.encode() not in self._tail:
            raise RuntimeError(f"A stream was cut short: {self._tail!r}")

    def data_received(self, data: bytes) -> None:
        if count := data.count(b'"text":'):
            self.counts.append(count)
            self.arrivals.append(time.perf_counter())
        self._tail = (self._tail + data)[-512:]

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set_result(None)


def run_all(url: str, streams: list[Stream]) -> float:
    """At once. Returns the seconds from the first connection to the last event."""

    async def run() -> None:
        await asyncio.gather(*(stream.run(url) for stream in streams))

    uvloop.run(run())
    return max(s.arrivals[-1] for s in streams) - min(s.started for s in streams)


def seconds_for(url: str, requests: list[Fields], prompt_tokens: int, max_tokens: int) -> float:
    """For all of them at once, each with its own fields and a new prompt."""
    return run_all(url, [Stream.of(fields, prompt_tokens, max_tokens) for fields in requests])


def seconds_to_first_token(url: str, fields: Fields, prompt_tokens: int, max_tokens: int) -> float:
    run_all(url, [stream := Stream.of(fields, prompt_tokens, max_tokens)])
    return stream.to_first_token
