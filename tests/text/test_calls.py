"""Calls and reasoning, from a template through the grammar to the parser, with no engine."""

import json
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import validate
from transformers import PreTrainedTokenizerFast

from lwt_engine.messages import Update
from lwt_engine.shared.grammars import Grammars
from lwt_server.catalog.catalog import Catalog
from lwt_server.errors import ApiError
from lwt_server.generation.choice import Choice
from lwt_server.generation.deltas import join
from lwt_server.generation.reply_parser import ReplyParser
from lwt_server.pipeline.chat import chat_job
from lwt_server.schema.messages import ChatBody
from tests.helpers.agents import (
    CALL_OF_WEATHER,
    END_OF_TURN,
    MARKERS,
    TEMPLATES,
    WEATHER,
    call,
    tool,
    write_scripted,
)
from tests.helpers.families import say

HELLO = [say("user", "Hello")]
EDIT = tool(
    "edit",
    required=["text", "line"],
    path={"type": "string", "pattern": "^[a-c]{1,3}$"},
    text={"type": "string"},
    line={"type": "integer", "minimum": 0, "maximum": 99},
    force={"type": "boolean"},
    mode={"enum": ["1", "12", 7]},
    note={"anyOf": [{"$ref": "#/$defs/Note"}, {"type": "null"}]},
    tags={"type": "array", "items": {"type": "string"}, "maxItems": 2},
)
EDIT["function"]["parameters"]["$defs"] = {
    "Note": tool("", n={"const": 1})["function"]["parameters"]
}
TOOLS = [EDIT, WEATHER, {"type": "function", "function": {"name": "now"}}]

quoting = st.lists(
    st.sampled_from([*MARKERS, *"\n '\"\\<)]é1", "    ", "null", "</function>", "x</parameter>"])
).map("".join)
edits = st.fixed_dictionaries(
    {"text": quoting, "line": st.integers(0, 99)},
    optional={
        "force": st.booleans(),
        "mode": st.sampled_from(["1", "12", 7]),
        "note": st.sampled_from([None, {"n": 1}]),
        "tags": st.lists(quoting, max_size=2),
    },
).map(lambda a: {key: a[key] for key in EDIT["function"]["parameters"]["properties"] if key in a})
calls = st.lists(edits.map(lambda a: ("edit", a)) | st.just(("now", {})), min_size=1, max_size=3)


class Served:
    def __init__(self, folder):
        self.model = Catalog([str(folder)], folder).find(None)
        self.vocabulary, self._grammars = self.model.vocabulary, Grammars(folder, self.model.config)

    def job(self, messages=HELLO, **fields):
        body = ChatBody.model_validate({"messages": messages, "tools": TOOLS} | fields)
        return chat_job(body, self.model, is_first=True)

    def prompt(self, messages=HELLO, **fields):
        return self.vocabulary.spell(self.job(messages, **fields).prompts[0].tokens).decode()

    def start(self, job):
        return self._grammars.compile(job.grammar).result().copy()

    def written(self, **reply):
        """The tokens of a reply as the template has it, with its end of turn."""
        before = self.job().prompts[0].tokens
        tokens = self.job([*HELLO, {"role": "assistant"} | reply]).prompts[0].tokens[len(before) :]
        return tokens[: tokens.index(*self.encode(END_OF_TURN)) + 1]

    def encode(self, text):
        return self.vocabulary.encode(text, special_tokens=True)

    def read(self, job, tokens, finish="stop"):
        choice, deltas = Choice(0, job.prompts[0], self.vocabulary), []
        for place, token in enumerate(tokens, 1):
            deltas.append(
                choice.take(Update(0, token, finish=finish if place == len(tokens) else None))
            )
            if deltas[-1].finish:
                break
        return join(deltas)[0]

    def allows(self, job, tokens):
        matcher = self.start(job)
        for token in tokens:
            if not matcher.allowed(self.vocabulary.ends)[token]:
                return False
            if token not in self.vocabulary.ends:
                matcher.advance([token])
        return True


@pytest.fixture(scope="module", params=product(TEMPLATES, ["tokens", "text"]), ids="-".join)
def served(request, tmp_path_factory):
    syntax, spelling = request.param
    markers = [m for m in MARKERS if m in TEMPLATES[syntax]] if spelling == "tokens" else []
    served = Served(write_scripted(tmp_path_factory.mktemp("m"), TEMPLATES[syntax], (), markers))
    served.syntax = syntax
    return served


def named(delta):
    return [(made.name, json.loads(made.arguments)) for made in delta.calls]


@settings(max_examples=15)
@given(st.sampled_from(["", "a <b\n"]), st.sampled_from(["", "Yes <t."]), calls)
def test_what_the_template_writes_is_allowed_and_read_back(served, reasoning, text, made):
    tool_calls = [call(name, **arguments) for name, arguments in made]
    tokens = served.written(content=text, reasoning_content=reasoning, tool_calls=tool_calls)
    job = served.job()
    assert served.allows(job, tokens)
    delta = served.read(job, tokens)
    assert (delta.reasoning, delta.text, delta.finish) == (reasoning, text, "tool_calls")
    assert json.dumps(named(delta)) == json.dumps(made)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "low"},
        {"tool_choice": {"type": "function", "function": {"name": "edit"}}},
    ],
)
def test_whatever_the_grammar_allows_is_a_valid_call(served, fields):
    job, random = served.job(**fields), np.random.default_rng(0)
    schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in TOOLS}
    # Free text would never end by chance.
    endings = [served.encode(text) for text in ("</think>", "\n</parameter>\n", '"', "'")]
    for _ in range(4):
        matcher, tokens = served.start(job), []
        while not tokens or tokens[-1] not in served.vocabulary.ends:
            allowed = np.flatnonzero(matcher.allowed(served.vocabulary.ends))
            plan = [int(random.choice(allowed))]
            for token in (
                endings[random.integers(4)]
                if len(allowed) > 100 and random.random() < 0.5
                else plan
            ):
                if not matcher.allowed(served.vocabulary.ends)[token]:
                    break
                tokens.append(token)
                if token not in served.vocabulary.ends:
                    matcher.advance([token])
        delta = served.read(job, tokens)
        assert (delta.text, delta.finish) == ("", "tool_calls"), served.vocabulary.spell(tokens)
        assert len(delta.calls) == 1 or fields == {"tool_choice": "required"}
        for name, arguments in named(delta):
            validate(arguments, schemas[name])


@pytest.mark.parametrize(
    "wrong",
    [call("other"), call("edit", text="a"), call("edit", text="a", line=100), call("now", a=1)],
)
def test_an_open_call_is_held_to_a_listed_tool_and_its_schema(served, wrong):
    for reasoning in ("", "Hm"):
        tokens = served.written(content="So", reasoning_content=reasoning, tool_calls=[wrong])
        assert not served.allows(served.job(), tokens)


def test_an_argument_may_quote_the_closing_marker_as_a_token(tmp_path):
    served, (start, body, end) = (
        Served(write_scripted(tmp_path, TEMPLATES["xml"])),
        CALL_OF_WEATHER["xml"],
    )
    value, job = f"{end}\n  {start}{end}", served.job()
    tokens = served.encode(start + body.replace("Oslo", value) + end + END_OF_TURN)
    assert served.allows(job, tokens)
    assert named(served.read(job, tokens)) == [("weather", {"city": value})]
    assert not served.allows(job, served.encode(start + body + start))


def test_a_call_that_is_cut_off_is_not_returned(served):
    tokens = served.written(content="So", tool_calls=[call("weather", city="</tool_call>")])
    job, end = served.job(), CALL_OF_WEATHER[served.syntax][-1]
    whole = served.vocabulary.spell(tokens).rindex(end.encode()) + len(end)
    for count in range(2, len(tokens)):
        delta = served.read(job, tokens[:count], "length")
        assert bool(delta.calls) == (len(served.vocabulary.spell(tokens[:count])) >= whole)
        assert delta.finish == "length"


@given(data=st.data(), effort=st.sampled_from([None, "low", "none"]))
def test_it_does_not_matter_how_a_reply_is_cut_into_pieces(served, data, effort):
    rules = served.job(reasoning_effort=effort).prompts[0].rules
    whole_call = CALL_OF_WEATHER[served.syntax]
    bits = [[bit] for bit in (*MARKERS, "<", "</", "<t", "\n", " ", "a")] + [whole_call]
    pieces = [bit for run in data.draw(st.lists(st.sampled_from(bits))) for bit in run]

    def parsed(cut):
        parser, parts, text = ReplyParser(rules), [], ""
        for piece in [*pieces, None]:
            if piece is not None and piece not in rules.marker_tokens:
                text += piece
                continue
            parts += [parser.feed(-1, text[a:b]) for a, b in pairwise([0, *cut(text), len(text)])]
            parts.append(parser.feed(rules.marker_tokens.get(piece), piece or "", piece is None))
            text = ""
        made = [(made.name, made.arguments) for made in parser.calls()]
        return list(map("".join, zip(*parts, strict=True))), made, parser.answer_start

    def anywhere(text):
        return sorted(data.draw(st.lists(st.integers(0, len(text)))))

    assert parsed(anywhere) == parsed(lambda text: []) == parsed(lambda text: range(len(text)))


@pytest.mark.parametrize("tools", [[], TOOLS])
@pytest.mark.parametrize(("effort", "opening"), [("low", ""), (None, "<think>")])
def test_a_schema_binds_the_answer_and_not_the_reasoning(served, tools, effort, opening):
    answer = json.dumps({"a": CALL_OF_WEATHER[served.syntax][0]})
    job = served.job(tools=tools, reasoning_effort=effort, response_format={"type": "json_object"})
    thought, end = served.encode(f"{opening}So: {{</think>\n\n"), served.encode(END_OF_TURN)
    tokens = (
        thought + served.vocabulary.encode_escaped(served.vocabulary.escape(answer), True) + end
    )
    assert served.allows(job, tokens)
    assert not served.allows(job, thought + served.encode("No"))
    assert served.allows(
        job, thought + served.encode("".join(CALL_OF_WEATHER[served.syntax])) + end
    ) == bool(tools)
    delta = served.read(job, tokens)
    assert (delta.reasoning, delta.text, delta.finish) == ("So: {", answer, "stop")


def test_a_choice_and_a_pattern_bind_the_answer_too(served):
    for rule in ({"guided_choice": ["a/b"]}, {"guided_regex": "a/b"}):
        job = served.job(tools=[], reasoning_effort="low", **rule)
        assert served.allows(job, served.encode(f"Hm</think>a/b{END_OF_TURN}"))
        assert not served.allows(job, served.encode("Hm</think>b"))


def test_a_stop_string_ends_only_the_answer(served):
    delta = served.read(served.job(stop="!"), served.encode("<think>a!b</think>\n\nc!d"), "length")
    assert (delta.reasoning, delta.text, delta.finish) == ("a!b", "c", "stop")


def test_plain_chat_has_no_grammar_and_without_reasoning_no_parser(served):
    assert served.job(tools=[]).grammar is served.job(tool_choice="none").grammar is None
    assert served.job(tools=[], reasoning_effort="none").prompts[0].rules is None


def test_a_keyword_that_cannot_be_enforced_is_refused_only_in_a_strict_tool(served):
    unique = tool("f", a={"type": "array", "uniqueItems": True})
    tokens = served.written(content="", tool_calls=[call("f", a=[1])])
    assert served.allows(served.job(tools=[unique]), tokens)
    unique["function"]["strict"] = True
    with pytest.raises(Exception, match="uniqueItems"):
        served.start(served.job(tools=[unique]))


def conversation(text):
    asked = say("assistant", text) | {
        "reasoning_content": text,
        "tool_calls": [call("f", a=[text])],
    }
    return [say("user", text), asked, say("tool", text) | {"tool_call_id": "call_1"}]


def test_a_conversation_with_tools_gets_the_ids_of_transformers(served):
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(served.model.folder / "tokenizer.json"))
    messages = conversation("é")
    ours = served.job(messages).prompts[0].tokens
    messages[1]["tool_calls"][0]["function"]["arguments"] = {"a": ["é"]}
    options = {"chat_template": TEMPLATES[served.syntax], "add_generation_prompt": True}
    assert ours == theirs.apply_chat_template(messages, TOOLS, **options)["input_ids"]


@pytest.mark.parametrize("marker", ["</tool_response>", "</think>", END_OF_TURN])
def test_a_marker_in_anything_that_a_client_wrote_stays_text(served, marker):
    def prompt(text):
        tools = [tool("f", **{text: {"description": text}})]
        job = served.job(conversation(text), tools=tools, chat_template_kwargs={"motto": text})
        tokens = job.prompts[0].tokens
        return [token for token in tokens if token > 256], served.vocabulary.spell(tokens).decode()

    tokens, text = prompt("§")
    assert prompt(marker) == (tokens, text.replace("§", marker))


@pytest.mark.parametrize(
    ("effort", "start", "end"),
    [
        ("high", "(xhigh)", ";<think>"),
        ("minimal", "(low)", ";<think>"),
        ("none", "<", "</think>"),
    ],
)
def test_an_effort_reaches_the_template_as_one_that_it_knows(served, effort, start, end):
    prompt = served.prompt(reasoning_effort=effort)
    assert (prompt.startswith(start), prompt.endswith(end)) == (True, True)


def test_the_last_message_can_be_continued(served):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert served.prompt([*HELLO, say("assistant", "Well, ")], **fields).endswith("t;Well, ")
    with pytest.raises(ApiError, match="must be the assistant's"):
        served.prompt(**fields)


def test_reasoning_that_is_continued_stays_apart_from_the_answer(served):
    messages = [*HELLO, say("assistant", "<think>Hm, ")]
    job = served.job(messages=messages, tools=[], continue_final_message=True)
    delta = served.read(job, served.encode("yes.</think>Hi"), "length")
    assert (delta.reasoning, delta.text) == ("yes.", "Hi")


def test_an_end_of_turn_that_has_no_token_ends_a_reply_as_text(tmp_path):
    served = Served(write_scripted(tmp_path, TEMPLATES["xml"].replace(END_OF_TURN, "<done>")))
    delta = served.read(served.job(tools=[]), served.encode("Hi<done>more"), "length")
    assert (delta.text, delta.finish) == ("Hi", "stop")


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({}, 16_384),
        ({"max_tokens": 10**9}, 262_144),
        ({"n": 128}, 2048),
        ({"n": 4, "logprobs": True, "top_logprobs": 15}, 16_384),
        ({"n": 8, "logprobs": True, "top_logprobs": 15}, 8192),
    ],
)
def test_a_limit_is_lowered_only_to_fit(tmp_path, fields, limit):
    served = Served(write_scripted(tmp_path, TEMPLATES["xml"]))
    assert served.job(tools=[], **fields).max_tokens == limit
