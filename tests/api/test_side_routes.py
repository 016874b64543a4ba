"""Models, the tokenizer and OpenAPI."""

from pathlib import Path

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors

from lwt_server.catalog.catalog import DEFAULT_MODEL
from lwt_server.catalog.locate import EMBEDDED
from lwt_server.errors import ApiError
from lwt_server.text import long_texts
from tests.helpers.sessions import checked
from tests.helpers.support import EOS


def test_one_model(sdk):
    assert sdk.models.retrieve("instruct") == sdk.models.list().data[1]
    with pytest.raises(openai.NotFoundError, match="No such model"):
        sdk.models.retrieve("some/other")


def test_text_goes_to_tokens_and_back(client):
    eos = checked(client.get("/tokenizer_info"))["eos_token"]
    assert checked(client.post("/tokenize", json={"content": eos}))["tokens"] == [EOS]
    text = f" é\r\n😊{eos}"
    tokens = checked(client.post("/tokenize", json={"prompt": text, "add_special_tokens": True}))
    assert tokens["count"] == 10
    assert checked(client.post("/detokenize", json=tokens))["prompt"] == text
    assert client.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"


def variants():
    plain, fussy = (
        Tokenizer.from_file(str(Path(EMBEDDED, DEFAULT_MODEL, "tokenizer.json"))) for _ in "ab"
    )
    fussy.normalizer, fussy.post_processor = (
        normalizers.NFC(),
        processors.ByteLevel(trim_offsets=True),
    )
    fussy.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return [plain, fussy]


bits = st.sampled_from(
    [" the", "re", " ", "  ", "\n", "'s", "123", "e\u0301", "日本", "😊", "<|endoftext|>", "a" * 90]
)


@given(st.sampled_from(variants()), st.lists(bits, min_size=30, max_size=60))
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(tokenizer, parts):
    text = "".join(parts) * 12
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_texts, "PIECE_CHARACTERS", 400)
        read = [token for piece in long_texts.encode_in_pieces(tokenizer, text) for token in piece]
    assert read == tokenizer.encode(text).ids


def test_pieces_are_small_and_an_endless_word_is_refused(monkeypatch):
    tokenizer, _ = variants()
    assert max(map(len, long_texts.encode_in_pieces(tokenizer, "日本、" * 50_000))) < 3 * 2**15
    monkeypatch.setattr(long_texts, "LONGEST_WORD", 1 << 16)
    with pytest.raises(ApiError, match="no break between words"):
        list(long_texts.encode_in_pieces(tokenizer, "a" * 70_000))


def test_every_route_does_as_openapi_says(client):
    spec = checked(client.get("/openapi.json"))
    for schema in spec["components"]["schemas"].values():
        if (
            "required" in schema
            and not schema["title"].endswith("Body")
            and schema["title"] != "Message"
        ):
            schema.setdefault("additionalProperties", False)
    unseen = {(method, path) for path, methods in spec["paths"].items() for method in methods}

    def check(value, content):
        schema = content["application/json"]["schema"] | {"components": spec["components"]}
        jsonschema.validate(value, schema)

    def call(method, path, body=None, content=None, **parameters):
        response = client.request(method, path.format(**parameters), json=body, content=content)
        operation = spec["paths"][path][method]
        unseen.discard((method, path))
        if body and response.is_success:
            check(body, operation["requestBody"]["content"])
        described = operation["responses"]["200" if response.is_success else "4XX"]["content"]
        kind = response.headers["content-type"].partition(";")[0]
        assert kind in described
        if kind == "application/json":
            check(response.json(), described)
        return response

    for streamed in (True, None):
        short = {"stream": streamed, "seed": None, "max_tokens": 3}
        call("post", "/v1/completions", short | {"prompt": "a", "echo": True, "logprobs": 1})
        messages = [{"role": "user", "content": "a"}]
        call("post", "/v1/chat/completions", short | {"messages": messages, "logprobs": True})
        made = call("post", "/v1/responses", short | {"input": messages, "top_logprobs": 1})
    for method, tail in (("get", ""), ("get", "/input_items"), ("delete", ""), ("get", "")):
        call(method, "/v1/responses/{response_id}" + tail, response_id=made.json()["id"])
    session = {"session_id": call("post", "/v1/sessions", {"id": None}).json()["id"]}
    exported = call("get", "/v1/sessions/{session_id}/export", **session).content
    call("post", "/v1/sessions/import", content=exported)
    for method, tail in (("get", ""), ("get", "/text"), ("post", "/fork"), ("delete", "")):
        call(method, "/v1/sessions/{session_id}" + tail, **session)
    for path in (
        "/v1/sessions",
        "/v1/models",
        "/v1/models/{model}",
        "/health",
        "/metrics",
        "/tokenizer_info",
    ):
        call("get", path, model="base")
    call("post", "/tokenize", {"prompt": "a"})
    call("post", "/detokenize", {"tokens": [1]})
    call("post", "/v1/trace", {"prompt": "ab"})
    assert not unseen
