"""JSON schemas, which even an untrained model must follow."""

import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from lwt_engine.engine import Engine
from lwt_engine.messages import Request, Sampling
from lwt_engine.models.checkpoint import load_model
from lwt_engine.shared.grammars import Grammars
from lwt_server.pipeline.grammar import grammar_for
from lwt_server.schema.constraints import Constraint
from lwt_server.text.vocabulary import Vocabulary
from tests.helpers.sessions import checked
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
    grammar = grammar_for(Constraint("", {"enum": ["ab", 12]}))
    free = Request(2, [5], 6, Sampling(seed=0, ignore_eos=True))
    updates = engine.run(Request(1, [5], 9, Sampling(seed=0), grammar=grammar), free)
    *reply, last = tokens_of(updates[1])
    vocabulary = Vocabulary(micro_folder / "tokenizer.json", MICRO.vocab_size, EOS)
    assert (json.loads(vocabulary.spell(reply)), last) in (("ab", EOS), (12, EOS))
    assert tokens_of(updates[2]) == tokens_of(engine.run(free)[2])


def test_a_grammar_that_fails_in_the_engine_fails_alone(ops, micro_folder):
    engine = Engine(load_model(micro_folder, ops), 2, grammars=Grammars(micro_folder, MICRO))
    broken = Request(
        1, [5, 6], 9, grammar=grammar_for(Constraint("", {"const": "a<|endoftext|>b"}))
    )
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


def with_properties(count, prefix="p"):
    return {"properties": {f"{prefix}{i}": {} for i in range(count)}}


COSTLY = {
    "1,024 properties in one object": with_properties(9000, ""),
    "4,096 entries": {"allOf": [with_properties(1000, prefix) for prefix in "abcde"]},
    "128 patternProperties": {"patternProperties": {f"^a{i}_": {} for i in range(500)}},
    "1,024 entries in one anyOf": {"anyOf": [{"required": [f"p{i}"]} for i in range(2000)]},
    "1,024 for minItems": {"$ref": "#/title", "title": {"minItems": 1e5}},
    "multipleOf": {"allOf": [{"multipleOf": 997}, {"multipleOf": 9.91}]},
    "100,000 as the common multiple": {"multipleOf": 86_400_000},
    "8,192 characters in one string": {"enum": ["a" * 9000]},
    "32,768 characters of patterns": {"pattern": r"\p{L}" * 7000},
}


@pytest.mark.parametrize("limit", COSTLY)
def test_a_costly_schema_is_refused_with_its_limit(client, limit):
    body = {"prompt": "a", "n": 128, "response_format": format_of(COSTLY[limit])}
    response = client.post("/v1/completions", json=body)
    assert (response.status_code, limit in response.json()["error"]["message"]) == (400, True)


def test_ordinary_uses_of_those_words_are_not_costly(client):
    fields = {"minItems": {"type": "number", "multipleOf": 0.25}, "pattern": {"const": "a"}}
    schema = {"type": "object", "properties": fields, "description": "long " * 9000}
    assert text_of(client, prompt="a", response_format=format_of(schema), max_tokens=1) == "{"


CHOICES = ["yes", "n/o", "a|b.*", 'très "😊"\n', ""]
ANY_CHOICE = "|".join(map(re.escape, CHOICES))


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": {"enum": [1, "a"]}}, '1|"a"'),
        ({"guided_json": '{"enum": [1, "a"]}'}, '1|"a"'),
        ({"guided_regex": "[0-9]{3}/[a-c]"}, "[0-9]{3}/[a-c]"),
        ({"guided_regex": "a ### Input: b"}, "a ### Input: b"),
        ({"guided_choice": CHOICES}, ANY_CHOICE),
        ({"structured_outputs": {"json": {"const": [1]}, "regex": None}}, r"\[1\]"),
        ({"structured_outputs": {"regex": "x+y"}, "logit_bias": {EOS: 9}}, "x+y"),
        ({"structured_outputs": {"choice": CHOICES}}, ANY_CHOICE),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, "{"),
        ({"guided_json": {"const": 1}, "response_format": format_of({"const": 1})}, "1"),
    ],
)
def test_vllms_constraints_hold_on_every_route(client, fields, pattern):
    fields = fields | {"model": "instruct", "temperature": 2, "seed": 0}
    texts = [choice["text"] for choice in complete(client, prompt="a", n=8, **fields)["choices"]]
    chat = checked(client.post("/v1/chat/completions", json=fields | {"messages": HELLO}))
    fields.pop("response_format", None)
    response = checked(client.post("/v1/responses", json=fields | {"input": "a"}))
    texts += [chat["choices"][0]["message"]["content"], response["output"][0]["content"][0]["text"]]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": "{"},
        {"guided_json": {"$ref": "#/nowhere"}},
        {"guided_regex": "("},
        {"guided_regex": "a" * 40_000},
        {"guided_regex": "a", "stop": "b"},
        {"guided_choice": "a"},
        {"guided_choice": ["a" * 9000]},
        {"guided_choice": ["a"], "response_format": {"type": "json_object"}},
        {"structured_outputs": {"grammar": 'root ::= "a"'}},
        {"structured_outputs": {"regex": "a", "choice": ["b"]}},
        {"structured_outputs": {"json": {}, "disable_additional_properties": True}},
        {"response_format": {"type": "json_object", "schema": {"const": 1}}},
        {"response_format": {"type": "json_object", "value": {"const": 1}}},
    ],
)
def test_a_constraint_that_cannot_hold_is_named(client, fields):
    response = client.post("/v1/completions", json={"prompt": "a", "stream": True} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
