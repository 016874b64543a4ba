"""JSON schemas, which even an untrained model must follow."""

import json
from typing import Literal

import pytest
from llguidance import LLMatcher
from pydantic import BaseModel, Field

from lwt_engine.engine import Engine
from lwt_engine.messages import Request, Sampling
from lwt_engine.models.checkpoint import load_model
from lwt_engine.shared.grammars import Grammars
from lwt_server.pipeline.grammar import grammar_for
from lwt_server.text.vocabulary import Vocabulary
from tests.helpers.support import EOS, MICRO, complete, encode, text_of, tokens_of

HELLO = [{"role": "user", "content": "Hello"}]


class Review(BaseModel):
    mood: Literal["good", "bad", "très 😊"]
    stars: int = Field(ge=1, le=5)
    note: str = Field(max_length=5)
    tags: list[bool] = Field(max_length=2)


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def test_the_sdks_parse_helpers(sdk):
    fields = {"model": "instruct", "temperature": 2}
    reply = sdk.chat.completions.parse(
        messages=HELLO, response_format=Review, n=12, seed=0, **fields
    )
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) > 6
    response = sdk.responses.parse(input="Hello", text_format=Review, **fields)
    assert isinstance(response.output_parsed, Review)


def test_json_object(client, base_folder):
    closing = dict.fromkeys(encode(base_folder, '}"'), 5)
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closing, "max_tokens": 2000}
    for choice in complete(client, prompt="a", n=8, seed=0, **fields)["choices"]:
        assert isinstance(json.loads(choice["text"]), dict)


def test_an_alpaca_header_ends_a_reply_but_not_a_json_string(client):
    text = "Hi ### Instruction: more"
    fields = {"prompt": "a", "model": "instruct", "logit_bias": {EOS: 100}}
    assert json.loads(text_of(client, response_format=format_of({"const": text}), **fields)) == text


@pytest.mark.parametrize(("links", "depth"), [(3000, 1), (200, 55)])
def test_the_deepest_schemas_do_not_end_the_server(client, links, depth):
    definitions = {str(links): {"type": "null"}}
    for link in range(links):
        definitions[str(link)] = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(depth):
            definitions[str(link)] = {"items": definitions[str(link)]}
    schema = format_of({"$ref": "#/$defs/0", "$defs": definitions})
    body = {"prompt": "a", "max_tokens": 3, "response_format": schema}
    assert client.post("/v1/completions", json=body).status_code in (200, 400)
    assert text_of(client, prompt="a", response_format=format_of({"const": 1})) == "1"


def test_many_optional_properties(client):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(1000)}}
    schema["additionalProperties"] = False
    reply = text_of(client, prompt="a", response_format=format_of(schema), max_tokens=9000, seed=0)
    assert set(json.loads(reply).values()) <= {None}


def test_a_special_tokens_text_never_ends_the_json_early(client):
    body = {"prompt": "a", "response_format": format_of({"const": "a<|endoftext|>b"})}
    assert "special token" in client.post("/v1/completions", json=body).json()["error"]["message"]


def test_every_back_end_follows_a_grammar_beside_a_free_reply(any_ops, micro_folder):
    engine = Engine(
        load_model(micro_folder, any_ops),
        2,
        8,
        tokens_per_sync=8,
        grammars=Grammars(micro_folder, MICRO),
    )
    grammar = grammar_for({"enum": ["ab", 12]}, "")
    free = Request(2, [5], 6, Sampling(seed=0, ignore_eos=True))
    updates = engine.run(Request(1, [5], 9, Sampling(seed=0), grammar=grammar), free)
    *reply, last = tokens_of(updates[1])
    vocabulary = Vocabulary(micro_folder / "tokenizer.json", MICRO.vocab_size, EOS)
    assert (json.loads(vocabulary.spell(reply)), last) in (("ab", EOS), (12, EOS))
    assert tokens_of(updates[2]) == tokens_of(engine.run(free)[2])


def test_a_grammar_that_fails_in_the_engine_fails_alone(ops, micro_folder):
    engine = Engine(load_model(micro_folder, ops), 2, grammars=Grammars(micro_folder, MICRO))
    broken = Request(1, [5, 6], 9, grammar=LLMatcher.grammar_from_regex("("))
    updates = engine.run(broken, Request(2, [6], 9, shares_prompt_with=1), Request(3, [5], 1))
    assert (updates[1][-1].fault, updates[3][-1].error, engine.waiting) == ("request", None, 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": format_of({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        (
            {"response_format": format_of({"not": {"const": 1}, "x-guidance": {"lenient": True}})},
            "cannot be enforced",
        ),
        ({"response_format": format_of({"$ref": "#/nowhere"})}, "cannot be enforced"),
        (
            {"response_format": format_of({"type": "integer", "minimum": 2, "maximum": 1})},
            "minimum",
        ),
        ({"response_format": format_of({"const": "a" * 140_000})}, "128 KiB"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 3}, "min_tokens"),
        ({"response_format": {"type": "json_object"}, "stop": ","}, "stops"),
        ({"response_format": format_of({"$ref": "#"})}, "cannot be enforced"),
        ({"response_format": format_of({"type": "string", "pattern": "("})}, "unclosed group"),
    ],
)
def test_what_cannot_be_enforced_is_refused(client, fields, cause):
    response = client.post(
        "/v1/chat/completions", json={"messages": HELLO, "stream": True} | fields
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "response_format")
    assert cause in error["message"]
