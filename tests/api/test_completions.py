"""`/v1/completions` on a real server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types import Completion

from tests.helpers.oracle import oracle_logprobs
from tests.helpers.support import EOS, SPARE_ROWS, TINY, complete, encode, stream, text_of

SEEDED = {"seed": 1, "max_tokens": 30, "ignore_eos": True}


def test_models_are_listed_and_the_first_is_the_default(client):
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [
        "base",
        "instruct",
    ]
    assert complete(client, prompt="a", max_tokens=1)["model"] == "base"


def test_the_sdk_reads_both_forms(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as sdk:
        fields = {"model": "base", "prompt": "abc", "seed": 3, "max_tokens": 9, "logprobs": 1}
        whole = sdk.completions.create(**fields)
        pieces = [chunk.choices[0].text for chunk in sdk.completions.create(stream=True, **fields)]
        with pytest.raises(openai.NotFoundError):
            sdk.completions.create(model="other", prompt="a")
    Completion.model_validate(whole.to_dict(), strict=True)
    assert "".join(pieces) == whole.choices[0].text
    assert whole.usage.prompt_tokens == 3


@pytest.mark.parametrize("extra", [{}, {"stop": ["a", " aa"]}, {"echo": True}, {"n": 3}])
def test_a_stream_adds_up_to_the_plain_reply(client, extra):
    fields = {"prompt": ["héllo", "x"], "logprobs": 2, "cache_prompt": False} | SEEDED | extra
    whole = complete(client, **fields)
    *chunks, last = stream(client, **fields, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    for choice in whole["choices"]:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        finishes = [part["finish_reason"] for part in own]
        assert finishes == [None] * (len(own) - 1) + [choice["finish_reason"]]
        for key, values in choice["logprobs"].items():
            assert [value for part in own for value in part["logprobs"][key]] == values


def test_choices_are_ordered_by_prompt_and_have_their_own_draws(client):
    reply = complete(client, prompt=["ab", "cde"], n=2, cache_salt="unused", **SEEDED)
    texts = [choice["text"] for choice in reply["choices"]]
    assert len(set(texts)) == 4
    assert texts[2] == text_of(client, prompt="cde", **SEEDED)
    counts = {"prompt_tokens": 5, "completion_tokens": 120, "total_tokens": 125}
    assert reply["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}


def test_a_seed_gives_the_same_reply_amid_other_traffic(client):
    alone = text_of(client, prompt="p", **SEEDED)
    with ThreadPoolExecutor(12) as pool:
        requests = [SEEDED, {"max_tokens": 50}] * 6
        texts = list(pool.map(lambda fields: text_of(client, prompt="p", **fields), requests))
    assert texts[::2] == [alone] * 6


@pytest.mark.parametrize("length", [1, 3, 600])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_exactly_the_tokens_given(client, base_folder, length, max_tokens):
    prompt = [(7 * i) % TINY.vocab_size for i in range(length)]
    fields = {"echo": True, "logprobs": 1, "logit_bias": {str(EOS): 100}, "top_k": 1}
    reply = complete(client, prompt=prompt, max_tokens=max_tokens, **fields)
    tokens, logprobs = prompt + [EOS] * max_tokens, reply["choices"][0]["logprobs"]
    expected = oracle_logprobs(base_folder, tokens)[:-1]
    assert {len(values) for values in logprobs.values()} == {len(tokens)}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    own = [row[token] for row, token in zip(expected, tokens[1:], strict=True)]
    assert logprobs["token_logprobs"][1:] == pytest.approx(own, abs=1e-4)
    best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
    assert best == pytest.approx(expected.max(1), abs=1e-4)
    assert reply["choices"][0]["finish_reason"] == ["length", "stop"][max_tokens]


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (-2, 0), (0, 2), (0, -2)])
def test_penalties_shift_the_logits_of_generated_tokens(client, base_folder, presence, frequency):
    fields = {"prompt": [5], "temperature": 0, "max_tokens": 30, "ignore_eos": True, "logprobs": 0}

    def chosen_logprobs(**penalties):
        return complete(client, **fields, **penalties)["choices"][0]["logprobs"]["token_logprobs"]

    tokens, counts, expected = [5], np.zeros(TINY.vocab_size), []
    for _ in range(30):
        logprobs = oracle_logprobs(base_folder, tokens)[-1]
        scores = logprobs - presence * (counts > 0) - frequency * counts
        tokens.append(scores[:-SPARE_ROWS].argmax())
        counts[tokens[-1]] += 1
        expected.append(logprobs[tokens[-1]])
    penalized = chosen_logprobs(presence_penalty=presence, frequency_penalty=frequency)
    assert penalized == pytest.approx(expected, abs=1e-4)
    assert penalized != chosen_logprobs()


def test_echo_offsets_point_into_the_text(client, base_folder):
    bias = {str(encode(base_folder, "z")[0]): 100}
    reply = complete(client, prompt="é b", echo=True, logprobs=0, max_tokens=2, logit_bias=bias)
    (choice,) = reply["choices"]
    assert choice["text"] == "é bzz"
    assert choice["logprobs"]["tokens"] == [r"bytes:\xc3", r"bytes:\xa9", " ", "b", "z", "z"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 4]


def test_a_reply_completes_the_last_character_of_an_echo(client, base_folder):
    *start, last = encode(base_folder, "a😊")
    assert text_of(client, prompt=start, echo=True, max_tokens=1, logit_bias={last: 100}) == "a😊"


def test_a_stop_string_ends_the_reply_and_its_count(client, base_folder):
    bias = {str(encode(base_folder, "z")[0]): 100}
    reply = complete(client, prompt="a", stop="zzz", logit_bias=bias, max_tokens=100_000)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", "stop")
    assert reply["usage"]["completion_tokens"] == 3


def test_ids_past_the_tokenizer_decode_to_nothing_and_are_never_sampled(client):
    spare = TINY.vocab_size - 1
    assert text_of(client, prompt=[spare], echo=True, max_tokens=0) == ""
    fields = {"prompt": [spare], "logprobs": 0, **SEEDED}
    biased = complete(client, **fields, logit_bias={str(spare): 100})
    assert biased["choices"] == complete(client, **fields)["choices"]


def test_a_completion_with_no_limit_has_256_tokens(client):
    assert complete(client, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 256


def test_line_separators_are_escaped_on_the_wire(client):
    (chunk,) = stream(client, prompt="\u2028\u2029\x85\r\n\n", echo=True, max_tokens=0)
    assert chunk["choices"][0]["text"] == "\u2028\u2029\x85\r\n\n"


@pytest.mark.parametrize("prompt", ["", [""], None])
def test_an_empty_prompt_starts_a_document(client, prompt):
    assert text_of(client, prompt=prompt, **SEEDED) == text_of(client, prompt=[EOS], **SEEDED)


@pytest.mark.parametrize("label", [None, "application/x-www-form-urlencoded", "text/plain"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_body_is_json_however_it_is_labelled_or_saved(client, label, encoding):
    nulls = dict.fromkeys(["model", "stop", "n", "temperature", "logprobs", "stream_options"])
    body = json.dumps({"prompt": "é😊", "user": "x"} | nulls | SEEDED, ensure_ascii=False)
    headers = {"content-type": label} if label else {}
    response = client.post("/v1/completions", content=body.encode(encoding), headers=headers)
    assert response.json()["choices"][0]["text"] == text_of(client, prompt="é😊", **SEEDED)


def refusal(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error


BAD_VALUES = {
    "prompt": [[], [[]], [330], [-1], [2**70], [1, "2"], [True], [1.0], ["a", [1]], 5, "\ud800"],
    "model": [5, "\ud800"],
    "input": ["for a raw prompt", 5],
    "max_tokens": [-2, 1.5, "5", True, 2**64],
    "min_tokens": [257],
    "temperature": [-1, 2.1, float("nan"), float("inf"), "1", 10**400],
    "top_p": [1.1],
    "top_k": [-2],
    "min_p": [-0.1],
    "repetition_penalty": [0],
    "presence_penalty": [3],
    "seed": [2**64],
    "stop": ["", [""], ["a"] * 65, "a" * 1025, [1], "\ud800"],
    "logit_bias": [{"330": 1}, {"-1": 1}, {"a": 1}, {"1": 101}, {"\ud800": 1}, [1]],
    "logprobs": [21, True],
    "n": [0, 129],
    "best_of": [2, -1],
    "suffix": ["end", "\ud800"],
    "response_format": [{"type": "grammar"}],
}


@pytest.mark.parametrize(
    ("param", "value"),
    [(param, value) for param, values in BAD_VALUES.items() for value in values],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_value_is_named_before_any_stream_begins(client, param, value):
    body = json.dumps({"prompt": "a", "stream": True, param: value})
    assert refusal(client.post("/v1/completions", content=body), 400)["param"] == param


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b"{}", "'prompt'"),
        (b"{'prompt': 'a'}", "not valid JSON.*double quotes"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (b"[" * 100_000, "body"),
    ],
    ids=range(6),
)
def test_a_bad_body_is_explained(client, body, message):
    error = refusal(client.post("/v1/completions", content=body), 400)
    assert re.search(message, error["message"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1] * (2**21 + 1)}, "prompt"),
        ({"prompt": "a1" * 2_000_000}, "prompt"),
        ({"prompt": ["a"] * 100, "input": "b" * 30_000, "model": "instruct"}, "prompt"),
        ({"max_tokens": 50_000, "logprobs": 20}, "max_tokens"),
        ({"prompt": [1] * 2049, "n": 128, "echo": True, "max_tokens": 0}, "max_tokens"),
    ],
)
def test_too_many_tokens_are_refused(client, fields, param):
    response = client.post("/v1/completions", json={"prompt": "a", "stream": True} | fields)
    error = refusal(response, 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    # Counting stopped soon after the limit.
    assert int(re.search(r"at least (\d+)", error["message"])[1]) < 2_200_000


def test_other_refusals_share_the_envelope(client):
    unknown = client.post("/v1/completions", json={"prompt": "a", "model": "other"})
    assert refusal(unknown, 404)["code"] == "model_not_found"
    refusal(client.get("/v1/nothing"), 404)
    refusal(client.get("/v1/completions"), 405)
    refusal(client.post("/v1/completions", json={"prompt": "a" * (16 << 20)}), 413)
    refusal(client.post("/v1/completions", content=iter([b" " * (1 << 20)] * 17)), 413)
