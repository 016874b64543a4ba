import json
import time

from msgspec.structs import replace
from tokenizers import Tokenizer

from benchmarks.untrained import LWT_80M
from lwt_engine.config import SamplingDefaults

TINY = replace(
    LWT_80M, vocab_size=330, dim=72, layers=2, heads=2, head_dim=64, experts=5, expert_dim=40
)
INSTRUCT = replace(TINY, template="alpaca", sampling=SamplingDefaults(0.5, 1.3))
SPARE_ROWS = 10
EOS = TINY.eos_token_id


def encode(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def tokens_of(updates):
    return [update.token for update in updates if update.token is not None]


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
