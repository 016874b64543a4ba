import json
import os
import subprocess
import time

from msgspec.structs import replace
from tokenizers import Tokenizer

from benchmarks.launch import LWT
from lwt_engine.diagnostics.untrained import LWT_80M
from lwt_engine.shared.configs.base import SamplingDefaults

TINY = replace(
    LWT_80M, vocab_size=330, dim=72, layers=2, heads=2, head_dim=64, experts=5, expert_dim=40
)
MICRO = replace(TINY, vocab_size=260, dim=16, layers=1, heads=1, head_dim=16, banks=2, expert_dim=8)
"""For the interpreter, which takes milliseconds for each program of a grid."""
INSTRUCT = replace(TINY, template="alpaca", sampling=SamplingDefaults(0.5, 1.3))
SPARE_ROWS = 10
EOS = TINY.eos_token_id


def encode(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def tokens_of(updates):
    return [update.token for update in updates if update.token is not None]


def results(updates):
    """Without what only tells of the cache."""
    return [replace(update, saved=[]) for update in updates if update.cached is None]


def complete(client, **fields):
    response = client.post("/v1/completions", json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def text_of(client, **fields):
    return complete(client, **fields)["choices"][0]["text"]


def stream(client, **fields):
    response = client.post("/v1/completions", json=fields | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, done, rest = response.content.decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def eventually(condition, patience=60):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def failed_start(*arguments, **environment):
    command, env = [LWT, "serve", *arguments], os.environ | environment
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def scripted(tokens):
    """Fields that make the model write these distinct tokens, in order."""
    bias = {str(token): 100 - 9 * place for place, token in enumerate(tokens)}
    return {"logit_bias": bias, "temperature": 0, "repetition_penalty": 100}
