"""Chat completions, through the openai SDK with its strict checks."""

import asyncio
import json
from pathlib import Path

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwt_engine.messages import Update
from lwt_server.catalog.catalog import Catalog
from lwt_server.generation.choice import Choice
from lwt_server.pipeline.chat import chat_job
from lwt_server.schema.messages import ChatBody
from tests.helpers.families import encode_messages, say
from tests.helpers.sessions import create, log_of
from tests.helpers.support import EOS, encode, scripted

NANO = Catalog([], Path("none")).find(None)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(instruct_folder):
    return Catalog([str(instruct_folder)], instruct_folder).find(None)


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        (HELLO, "### Instruction:\nHello\n\n"),
        ([say("user", "\ufeffa\r\nb\r\n")], "### Instruction:\na\nb\n\n"),
        (
            [say("system", "S"), say("developer", "T"), say("user", "U")],
            "S\n\nT\n\n### Instruction:\nU\n\n",
        ),
        ([say("system", ""), say("user", "U"), say("tool", "V")], "### Instruction:\nU\n\nV\n\n"),
        ([say("user", [{"type": "text", "text": t} for t in "ab"])], "### Instruction:\na\nb\n\n"),
        (
            [say("user", "U"), say("assistant", " A\n"), say("user", "V")],
            "### Instruction:\nU\n\n### Response:\n A\n\n\n### Instruction:\nV\n\n",
        ),
        ([say("assistant", None)], "### Response:\n\n\n"),
    ],
)
def test_messages_are_rendered_as_alpaca(model, messages, text):
    assert (
        model.vocabulary.spell(encode_messages(messages, model, True)).decode()
        == f"{text}### Response:\n"
    )


texts = st.text("ab#\n é", max_size=6) | st.just("<|endoftext|>")
new_messages = st.lists(
    st.builds(say, st.sampled_from(["system", "user"]), texts), min_size=1, max_size=3
)


@given(st.lists(st.tuples(new_messages, texts), min_size=1, max_size=4))
def test_each_turn_extends_the_last_and_special_text_stays_text(turns):
    nano, history, log = NANO, [], []
    for messages, reply in turns:
        log += encode_messages(messages, nano, is_first=not history)
        history += messages
        assert encode_messages(history, nano, True) == log
        log += nano.vocabulary.encode(reply, special_tokens=False)
        history.append(say("assistant", reply))
    assert nano.config.eos_token_id not in log


def chat(sdk, messages=HELLO, **fields):
    return sdk.chat.completions.create(model="instruct", messages=messages, extra_body=fields)


def test_a_stream_adds_up_to_the_plain_reply(sdk):
    fields = {"n": 2, "seed": 3, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    whole, usage = chat(sdk, **fields), {"include_usage": True}
    with sdk.chat.completions.stream(
        model="instruct", messages=HELLO, stream_options=usage, **fields
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert chunks[-1].choices == []
    assert joined.usage.completion_tokens == whole.usage.completion_tokens
    for ours, plain in zip(joined.choices, whole.choices, strict=True):
        own = [c for chunk in chunks for c in chunk.choices if c.index == plain.index]
        assert [c.delta.role for c in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [plain.finish_reason]
        assert (ours.message.content, ours.logprobs.content) == (
            plain.message.content,
            plain.logprobs.content,
        )


def test_the_async_client_and_its_stream_helpers(server, instruct_folder):
    async def converse():
        options = {
            "base_url": f"{server.url}/v1",
            "api_key": "-",
            "_strict_response_validation": True,
        }
        script = {
            "model": "instruct",
            "extra_body": scripted([*encode(instruct_folder, "Hi"), EOS]),
        }
        async with openai.AsyncOpenAI(**options) as sdk:
            async with sdk.chat.completions.stream(messages=HELLO, **script) as stream:
                completion = await stream.get_final_completion()
            async with sdk.responses.stream(input="Hello", **script) as stream:
                response = await stream.get_final_response()
            plain = await sdk.completions.create(prompt="Hello", **script)
            models = [model.id async for model in sdk.models.list()]
        return (
            completion.choices[0].message.content,
            response.output_text,
            plain.choices[0].text,
            models,
        )

    assert asyncio.run(converse()) == ("Hi", "Hi", "Hi", ["base", "instruct"])


@pytest.mark.parametrize(("text", "stop"), [("a😊", []), ("a😊xy", ["xy"])])
def test_the_logprobs_bytes_spell_the_content(sdk, instruct_folder, text, stop):
    script = scripted([*encode(instruct_folder, text), EOS])
    (choice,) = chat(sdk, logprobs=True, top_logprobs=1, stop=stop, top_k=1, **script).choices
    assert bytes(b for entry in choice.logprobs.content for b in entry.bytes).decode() == "a😊"
    assert choice.message.content == "a😊"
    assert all(len(e.top_logprobs) == 1 and e.logprob < 0 for e in choice.logprobs.content)


def test_a_resent_history_and_a_session_read_the_same_tokens(sdk, client, instruct_folder):
    session, history, usages = create(client, model="instruct"), [], []
    script = scripted(encode(instruct_folder, "Hi!?")) | {"stop": "!"}
    for new in ([say("system", "Resent."), say("user", "One")], [say("user", "Two")]):
        history += new
        resent, turn = chat(sdk, history, **script), chat(sdk, new, session=session, **script)
        assert resent.usage.prompt_tokens == turn.usage.prompt_tokens
        history.append(resent.choices[0].message.to_dict())
        usages.append(resent.usage)
    assert usages[1].prompt_tokens_details.cached_tokens == usages[0].prompt_tokens - 1
    turn = "\n\n### Instruction:\n{}\n\n### Response:\nHi".format
    assert log_of(client, session) == encode(instruct_folder, f"Resent.{turn('One')}{turn('Two')}")


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"max_completion_tokens": 3, "max_tokens": 9}, 3),
        ({"max_completion_tokens": None, "max_tokens": 4}, 4),
        ({}, 256),
    ],
)
def test_the_token_limit_is_kept_and_reported(sdk, fields, tokens):
    reply = chat(sdk, logit_bias={300: 100}, repetition_penalty=1, **fields)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (tokens, "length")


def test_a_model_that_talks_to_itself_is_cut_off_and_the_header_is_not_logged(model):
    job = chat_job(ChatBody.model_validate({"messages": HELLO}), model, is_first=True)
    choice, deltas = Choice(0, job.prompts[0], model.vocabulary), []
    for token in model.vocabulary.encode("Hi\n\n### Instruction:", special_tokens=False):
        deltas.append(choice.take(Update(0, token)))
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish) == ("Hi", "stop")
    assert model.vocabulary.spell(choice.shown()) == b"Hi"


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
def test_unicodes_line_separators_are_escaped_on_the_wire(client, instruct_folder, route):
    script = scripted([*encode(instruct_folder, "\u2028\u0085"), EOS])
    body = {"messages": HELLO, "stream": True}
    if route == "responses":
        body |= {"input": "\u2029", "instructions": "\u2029"}
    events = client.post(f"/v1/{route}", json=body | script).content
    assert (events.isascii(), rb"\u2028" in events, rb"\u0085" in events) == (True, True, True)


def test_a_stop_token_ends_the_reply_unseen(sdk, instruct_folder):
    tokens = encode(instruct_folder, "abc")
    (choice,) = chat(sdk, stop_token_ids=tokens[1:2], **scripted(tokens)).choices
    assert (choice.message.content, choice.finish_reason) == ("a", "stop")


def test_tools_and_unknown_fields_are_ignored(sdk):
    tools = [{"type": "function", "function": {"name": "f"}}]
    named = [HELLO[0] | {"name": "ann", "tool_calls": None}]
    extras = {
        "tools": tools,
        "tool_choice": "auto",
        "user": "u",
        "store": False,
        "metadata": {},
        "stop": None,
    }
    assert chat(sdk, named, seed=1, **extras).choices == chat(sdk, seed=1).choices


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": [say("king", "a")]},
        {"messages": [say("user", 5)]},
        {"messages": [{"role": "user", "text": "a"}]},
        {"messages": [say("user", "\ud800")]},
        {"messages": [say("user", [{"type": "image_url", "image_url": {"url": "a"}}])]},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"top_logprobs": 2},
        {"max_completion_tokens": -2},
        {"stop_token_ids": [999_999]},
        {"audio": {"voice": "alloy"}},
    ],
)
def test_what_ignoring_would_mislead_about_is_refused(client, fields, streamed):
    body = json.dumps({"messages": HELLO, "stream": streamed} | fields)
    response = client.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


def test_too_long_a_conversation_is_refused_before_the_stream(sdk):
    with pytest.raises(openai.BadRequestError, match="maximum context length is") as refused:
        chat(sdk, [say("user", "ab " * 800_000)], stream=True)
    assert refused.value.code == "context_length_exceeded"
    assert "context_length_exceeded" in str(refused.value)  # where LangChain looks
