"""microgpt, from its JSON file to every route."""

import json
import math

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from lwt_engine.errors import ModelError
from lwt_server.catalog.catalog import Catalog
from lwt_server.sessions.export_format import Export, Header
from tests.helpers.families import ALPHABET, microgpt_json, say
from tests.helpers.sessions import cached, checked, create, export, fork, log_of, refusal
from tests.helpers.support import complete, text_of

BOS = 26
ENDLESS = {"logit_bias": {str(BOS): -100}}


def oracle(weights, tokens):
    """Log-probabilities after each token, in float64, with no cache."""

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, -1, keepdims=True)

    w, n = {name: np.array(rows) for name, rows in weights.items()}, len(tokens)
    x = norm(w["wte"][tokens] + w["wpe"][:n])
    for at in (f"layer{i}." for i in range(len(w) // 6)):
        q, k, v = ((norm(x) @ w[f"{at}attn_w{role}"].T).reshape(n, 4, -1) for role in "qkv")
        scores = np.einsum("thd,shd->hts", q, k) / math.sqrt(q.shape[-1])
        attention = np.exp(log_softmax(np.where(np.tri(n), scores, -np.inf)))
        x = x + np.einsum("hts,shd->thd", attention, v).reshape(n, -1) @ w[at + "attn_wo"].T
        x = x + np.maximum(norm(x) @ w[at + "mlp_fc1"].T, 0) @ w[at + "mlp_fc2"].T
    return log_softmax(x @ w["lm_head"].T)


def test_ann_has_the_published_probabilities(families):
    reply = complete(families, prompt="ann", max_tokens=1, logprobs=5, temperature=0)
    (top,) = reply["choices"][0]["logprobs"]["top_logprobs"]
    published = {"a": 0.245984, "n": 0.098837, "e": 0.090440, "i": 0.082101, "<|bos|>": 0.081959}
    assert {key: math.exp(value) for key, value in top.items()} == pytest.approx(
        published, abs=2e-6
    )
    assert reply["usage"]["prompt_tokens"] == 4


def test_an_empty_prompt_samples_names(families):
    assert text_of(families, prompt="", temperature=0) == "anan"
    names = [c["text"] for c in complete(families, prompt="", n=8, seed=0)["choices"]]
    assert len(set(names)) > 4
    assert all(name.isalpha() and len(name) <= 16 for name in names)


@settings(max_examples=15)
@given(st.text(ALPHABET, min_size=1, max_size=11))
def test_three_layers_and_any_characters_match_the_oracle(families, text):
    scoring = {"model": "deep", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = complete(families, prompt=text, **scoring)["choices"]
    tokens = [len(ALPHABET), *map(ALPHABET.index, text)]
    expected = oracle(microgpt_json(ALPHABET, 3)["weights"], tokens)[range(len(text)), tokens[1:]]
    assert choice["text"] == text
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=1e-4)
    assert choice["logprobs"]["text_offset"] == [0, *range(len(text))]


def test_token_ids_are_taken_as_given_and_tokenize_gives_a_prompts(families):
    assert complete(families, prompt=[0, 13], max_tokens=0)["usage"]["prompt_tokens"] == 2
    tokens = checked(families.post("/tokenize", json={"prompt": "an"}))
    assert tokens == {"tokens": [BOS, 0, 13], "count": 3, "max_model_len": 16}
    bare = {"prompt": "an", "add_special_tokens": False}
    assert checked(families.post("/tokenize", json=bare))["tokens"] == [0, 13]


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [("anN", "unknown_character", "U+004E"), ("a" * 16, "context_length_exceeded", "16 tokens")],
)
def test_every_route_refuses_what_the_model_cannot_read(families, text, code, words):
    for path, body in (
        ("/v1/completions", {"prompt": ["a", text], "stream": True}),
        ("/v1/completions", {"prompt": text, "session": create(families)}),
        ("/v1/chat/completions", {"messages": [say("user", text)], "stream": True}),
        ("/v1/responses", {"input": text}),
        ("/tokenize", {"prompt": text}),
    ):
        response = families.post(path, json=body)
        assert refusal(response) == (400, code)
        assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("given_letters", [0, 3, 15])
def test_generation_ends_at_the_window(families, given_letters):
    choices = complete(families, prompt="a" * given_letters, n=3, **ENDLESS)["choices"]
    ends = {(len(choice["text"]), choice["finish_reason"]) for choice in choices}
    assert ends == {(16 - given_letters, "length")}


def test_a_session_is_one_name_and_ends_at_the_window(families):
    session = create(families)
    for letters in ("a", "nn"):
        complete(families, session=session, prompt=letters, max_tokens=0)
    assert log_of(families, session) == [BOS, 0, 13, 13]
    moved = checked(families.post("/v1/sessions/import", content=export(families, session)))["id"]
    expected = text_of(families, prompt="anni", temperature=0, **ENDLESS)
    for copy in (fork(families, session), moved):
        reply = complete(families, session=copy, prompt="i", temperature=0, **ENDLESS)
        assert (reply["choices"][0]["text"], cached(reply)) == (expected, 3)
        full = families.post("/v1/completions", json={"session": copy, "prompt": ""})
        assert refusal(full) == (400, "context_length_exceeded")
    checked(families.post("/v1/sessions/import", content=export(families, moved)))


def test_a_log_past_the_window_is_not_imported(families):
    header = Export.decode(export(families, create(families))).header
    data = Export(Header(header.model, header.tokenizer, 1), bytes(4 * 18), None).encode()
    assert refusal(families.post("/v1/sessions/import", content=data)) == (400, "invalid_export")


def test_each_message_starts_a_name(families):
    greedy, expected = {"temperature": 0}, text_of(families, prompt="ka", temperature=0)
    messages = [say("system", "Be kind!"), say("user", "A?"), say("assistant", "b")]
    body = greedy | {"messages": [*messages, say("user", "ka\n")]}
    chat = checked(families.post("/v1/chat/completions", json=body))
    assert chat["choices"][0]["message"]["content"] == expected
    first = checked(families.post("/v1/responses", json={"input": "ann", "instructions": "Hi!"}))
    body = greedy | {"input": "ka", "previous_response_id": first["id"]}
    second = checked(families.post("/v1/responses", json=body))
    assert second["output"][0]["content"][0]["text"] == expected


def test_json_is_refused(families):
    body = {"prompt": "", "response_format": {"type": "json_object"}}
    assert families.post("/v1/completions", json=body).status_code == 400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"uchars": "aab"}, "a character twice"),
        ({"uchars": ["a", "bc", "d"]}, "single characters"),
        ({"uchars": "ab\ud800"}, "single characters"),
        ({"uchars": "ab"}, r"wte has shape \[4, 8\] and not \[3, 8\]"),
        ({"weights": []}, "lacks `uchars` or `weights`"),
        ({"wpe": [[1.0] * 8, [1.0]]}, "rows of wpe differ"),
        ({"wpe": [[math.nan] * 8]}, "wpe holds NaN"),
        ({"wpe": [[1e300] * 8]}, "wpe holds NaN or a value beyond"),
        ({"wpe": [["1"] * 8]}, "wpe is not a list of rows"),
        ({"wpe": []}, "wpe is empty"),
        ({"layer1.attn_wq": [[0] * 8] * 8}, "lacks layer1.attn_wk"),
        ({"bias": [[0]]}, "holds bias"),
        (microgpt_json("abc", 1, dim=6), "6 does not divide into 4 heads"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, change, message):
    keys = microgpt_json("abc", 1)
    (keys if change.keys() <= keys.keys() else keys["weights"]).update(change)
    (tmp_path / "names.json").write_text(json.dumps(keys))
    with pytest.raises(ModelError, match=rf"names\.json.*{message}"):
        Catalog([str(tmp_path / "names.json")], tmp_path)


def test_a_file_is_converted_to_float32_once_for_each_content(tmp_path):
    def folder_for(layers):
        (tmp_path / "names.json").write_text(json.dumps(microgpt_json("abc", layers)))
        return Catalog([str(tmp_path / "names.json")], tmp_path).find("names").folder

    assert folder_for(1) == folder_for(1) != folder_for(11)
    weights = safetensors.numpy.load_file(folder_for(11) / "model.safetensors")
    assert {matrix.dtype for matrix in weights.values()} == {np.dtype("float32")}
