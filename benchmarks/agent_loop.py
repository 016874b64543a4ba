"""An agent's tool loop under a template that rewrites the past: what each step reads again."""

import json
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import httpx

from benchmarks.launch import running_server
from benchmarks.load import Fields
from benchmarks.untrained import write_untrained
from lwt_engine.shared.configs.base import ModelConfig

REWRITING_TEMPLATE = """\
{%- set asked = messages | map(attribute='role') | list -%}
{%- if 'user' not in asked -%}{{ raise_exception('There is no question') }}{%- endif -%}
{%- if tools -%}{{ '[tools]\\n' + tools | tojson + '<|endoftext|>\\n' }}{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == 'system' and not loop.first -%}{{ raise_exception('Too late') }}{%- endif -%}
  {{- '[' + m.role + ']\\n' -}}
  {%- if m.role == 'assistant' and 'user' not in asked[loop.index:] -%}
    {{- '<think>\\n' + m.reasoning_content | default('') | trim + '\\n</think>\\n\\n' -}}
  {%- endif -%}
  {{- m.content | trim -}}
  {%- for call in m.tool_calls | default([]) -%}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
    {{- call.function.arguments | tojson + '}\\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|endoftext|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '[assistant]\\n<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') -}}
{%- endif -%}"""
"""As Qwen's does, it drops the reasoning of every reply before the last user message."""

_REPLY_TOKENS = 8
_RESULT_TOKENS = 100
_SECONDS_TO_SAVE = 5


class Step(NamedTuple):
    prompt_tokens: int
    tokens_read: int
    seconds_to_first_token: float


class Agent:
    """An untrained model calls nothing, so the calls are made up. No reasoning is sent back."""

    def __init__(self, session: str | None, system_tokens: int) -> None:
        self._session, self._random = session, random.Random(str(session))
        self._history: list[Fields] = [{"role": "system", "content": self._text(system_tokens)}]
        self._sent = 0

    def ask(self, http: httpx.Client) -> Step:
        return self._send(http, {"role": "user", "content": self._text(50)})

    def call_tool(self, http: httpx.Client) -> Step:
        function = {"name": "read", "arguments": json.dumps({"path": self._text(10)})}
        call = {"id": "call", "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": "call", "content": self._text(_RESULT_TOKENS)}
        return self._send(http, {"role": "assistant", "tool_calls": [call]}, result)

    def _text(self, tokens: int) -> str:
        return "".join(self._random.choices(ascii_lowercase, k=tokens))

    def _send(self, http: httpx.Client, *messages: Fields) -> Step:
        self._history += messages
        body = {
            "session": self._session,
            "messages": self._history[self._sent if self._session else 0 :],
            "max_tokens": _REPLY_TOKENS,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        self._sent, started, seconds = len(self._history), time.perf_counter(), 0.0
        with http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                deltas = [choice["delta"] for choice in chunk["choices"]]
                if any(delta.get("content") or delta.get("reasoning_content") for delta in deltas):
                    seconds = seconds or time.perf_counter() - started
        prompt, details = chunk["usage"]["prompt_tokens"], chunk["usage"]["prompt_tokens_details"]
        return Step(prompt, prompt - details["cached_tokens"], seconds)


def run(
    scratch: Path, config: ModelConfig, *flags: str, steps: int = 20, system_tokens: int = 4000
) -> None:
    model = write_untrained(scratch / "agent", config)
    (model / "chat_template.jinja").write_text(REWRITING_TEMPLATE, "utf-8")

    @contextmanager
    def serving_until_killed() -> Iterator[httpx.Client]:
        with (
            running_server(model, "--data-dir", scratch / "agent-data", *flags) as server,
            httpx.Client(base_url=server.url, timeout=3600) as http,
        ):
            yield http
            time.sleep(_SECONDS_TO_SAVE)
            server.process.kill()

    resent, stored = Agent(None, system_tokens), Agent("agent", system_tokens)
    with serving_until_killed() as http:
        http.post("/v1/sessions", json={"id": "agent"}).raise_for_status()
        for name, agent in ("resent", resent), ("session", stored):
            _show(f"{name}: the first question", [agent.ask(http)])
            _show(f"{name}: median of {steps} steps", [agent.call_tool(http) for _ in range(steps)])
            if agent is resent:
                _show(f"{name}: the next question", [agent.ask(http)])
    with serving_until_killed() as http:
        _show("session, after kill -9: a step", [stored.call_tool(http)])
        _show("session, after kill -9: the next question", [stored.ask(http)])


def _show(label: str, steps: list[Step]) -> None:
    prompt, read, seconds = (statistics.median(column) for column in zip(*steps, strict=True))
    print(f"{label:<44}read {read:5.0f} of {prompt:5.0f} tokens, the first in {seconds:7.3f} s")
