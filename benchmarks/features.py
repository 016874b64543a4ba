"""Each feature through its route, small and large, beside a plain completion of as many tokens."""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import httpx
import typer
from msgspec.structs import replace

from benchmarks.launch import running_server
from benchmarks.load import PROMPT_VOCABULARY, Fields, seconds_for
from benchmarks.untrained import write_untrained
from lwt_engine.diagnostics.timing import new_prompt
from lwt_engine.diagnostics.untrained import LWT_80M, MAMBA2_130M
from lwt_engine.shared.configs.base import ModelConfig


class Lengths(NamedTuple):
    """In tokens. The untrained models' tokenizer makes a token of each character."""

    prompt: int
    reply: int


SIZES = {"small": Lengths(prompt=32, reply=16), "large": Lengths(prompt=2000, reply=200)}
REPEATS = 5

_LIST = {"type": "array", "items": {"type": "string"}, "minItems": 500}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "list", "schema": _LIST}}
_COMPLETIONS: dict[str, Fields] = {
    "top_p and top_k": {"top_p": 0.9, "top_k": 1000},
    "penalties, bias": {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {"9": 1}},
    "four stop strings": {"stop": [" zz!", " a!", "\n\n!", "###!"]},
    "logprobs 0": {"logprobs": 0},
    "logprobs 20": {"logprobs": 20},
    "scoring": {"echo": True, "logprobs": 0, "max_tokens": 0},
    "scoring, top 5": {"echo": True, "logprobs": 5, "max_tokens": 0},
    "n 8": {"n": 8},
    "JSON schema": {"response_format": _SCHEMA, "ignore_eos": False},
}
_OTHER_MODELS: dict[str, ModelConfig | None] = {
    "microgpt": None,
    "lwt-nano": None,
    "LWT-80M": LWT_80M,
    "LWT-80M, SiLU, gates by channel, bare sum": replace(
        LWT_80M, qk_map="silu", gate="channel", merge="bare_sum", head_norm="each_bank"
    ),
    "LWT, 410M": replace(LWT_80M, dim=1024, layers=18, heads=16, expert_dim=640),
    "Mamba-2 130M": MAMBA2_130M,
    "Mamba-2 370M": replace(MAMBA2_130M, dim=1024, layers=48, heads=32),
}


def _text(length: int) -> str:
    return "".join(random.choices("etaoin shrdlu", k=length))


def _requests(http: httpx.Client, size: str) -> dict[str, Callable[[], tuple[str, Fields]]]:
    length, tokens = SIZES[size]
    endless = {"max_tokens": tokens, "ignore_eos": True}
    session = {"session": http.post("/v1/sessions").json()["id"]}

    def completion(fields: Fields) -> Callable[[], tuple[str, Fields]]:
        return lambda: ("/v1/completions", {"prompt": _text(length)} | endless | fields)

    def chat() -> tuple[str, Fields]:
        turns = [
            {"role": "assistant" if i % 2 else "user", "content": _text(32)}
            for i in range(length // 64 | 1)
        ]
        return "/v1/chat/completions", {"messages": turns} | endless

    def response() -> tuple[str, Fields]:
        return "/v1/responses", {"input": _text(length), "max_output_tokens": tokens} | endless

    requests = {name: completion(fields) for name, fields in _COMPLETIONS.items()}
    return requests | {"session turn": completion(session), "chat": chat, "responses": response}


def _beside_plain(http: httpx.Client, request: Callable[[], tuple[str, Fields]]) -> str:
    def timed(route: str, body: Fields) -> tuple[float, Any]:
        reply = http.post(route, json=body).raise_for_status()
        return reply.elapsed.total_seconds(), reply.json()["usage"]

    def pair() -> tuple[float, float]:
        route, body = request()
        seconds, usage = timed(route, body)
        read = usage.get("prompt_tokens") or usage["input_tokens"]
        written = usage["total_tokens"] - read
        prompt = new_prompt(PROMPT_VOCABULARY, len(body["prompt"]) if "session" in body else read)
        plain = {
            "prompt": prompt,
            "max_tokens": max(1, written // body.get("n", 1)),
            "ignore_eos": True,
        }
        return seconds, seconds / timed("/v1/completions", plain)[0]

    _, *pairs = (pair() for _ in range(1 + REPEATS))
    seconds, ratio = map(median, zip(*pairs, strict=True))
    return f"{1000 * seconds:,.0f} ms, {ratio:.2f}x"


def _trace_beside_scoring(http: httpx.Client, size: str) -> str:
    def seconds(route: str, fields: Fields) -> float:
        body = fields | {"prompt": _text(SIZES[size].prompt)}
        return http.post(route, json=body).raise_for_status().elapsed.total_seconds()

    scoring = _COMPLETIONS["scoring"]
    pairs = [
        (seconds("/v1/trace", {}), seconds("/v1/completions", scoring)) for _ in range(REPEATS)
    ]
    return f"{1000 * median(a for a, _ in pairs):,.0f} ms, {median(a / b for a, b in pairs):.2f}x"


def routes(scratch: Path) -> None:
    with (
        running_server(write_untrained(scratch / "lwt", LWT_80M), "--device", "cpu") as server,
        httpx.Client(base_url=server.url, timeout=600) as http,
    ):
        seconds_for(server.url, [{}] * 100, 2, 2)
        by_size = [_requests(http, size) for size in SIZES]
        print(f"| Feature | {' | '.join(SIZES)} |\n|---|---|---|")
        for name in by_size[0]:
            cells = (_beside_plain(http, requests[name]) for requests in by_size)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        cells = (_trace_beside_scoring(http, size) for size in SIZES)
        print(f"| trace, against scoring | {' | '.join(cells)} |")


def _rate(url: str, vocabulary: int, streams: int, lengths: Lengths) -> str:
    """Generated tokens a second. With replies of one token, prompt tokens a second."""
    length, tokens = lengths

    def seconds() -> float:
        load = [{"prompt": new_prompt(vocabulary, length)} for _ in range(streams)]
        return seconds_for(url, load, 0, tokens)

    _, *runs = (seconds() for _ in range(4))
    return f"{streams * (tokens if tokens > 1 else length) / median(runs):,.0f}"


def models(scratch: Path) -> None:
    print("| Model | Start, s | 1 stream | 32 streams | Prefill |\n|---|---|---|---|---|")
    for name, config in _OTHER_MODELS.items():
        source = write_untrained(scratch / "model", config) if config else name
        with running_server(source, "--device", "cpu"):
            pass  # Now its kernels are compiled.
        started = time.perf_counter()
        with running_server(source, "--device", "cpu") as server:
            start = time.perf_counter() - started
            vocabulary = 8192
            decode, prefill = Lengths(prompt=16, reply=64), Lengths(prompt=1024, reply=1)
            if name == "microgpt":  # Its window is 16 tokens.
                vocabulary = 26
                decode, prefill = Lengths(prompt=1, reply=15), Lengths(prompt=16, reply=1)
            rates = (
                _rate(server.url, vocabulary, streams=1, lengths=decode),
                _rate(server.url, vocabulary, streams=32, lengths=decode),
                _rate(server.url, vocabulary, streams=1, lengths=prefill),
            )
            print(f"| {name} | {start:.1f} | {' | '.join(rates)} |", flush=True)


PARTS = {"routes": routes, "models": models}


def main(parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None) -> None:
    """Print medians as Markdown. Run it on an otherwise idle machine."""
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts or PARTS:
            PARTS[part](Path(scratch))


if __name__ == "__main__":
    typer.run(main)
