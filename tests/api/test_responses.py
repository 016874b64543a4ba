"""The Responses API, through the openai SDK with its strict checks."""

import openai
import pytest

from tests.helpers.sessions import refusal
from tests.helpers.support import EOS, encode, scripted


@pytest.fixture(scope="module")
def hi(instruct_folder):
    return scripted([*encode(instruct_folder, "Hi"), EOS])


def respond(sdk, script, text="Hello", **fields):
    logprobs = ["message.output_text.logprobs"]
    return sdk.responses.create(
        model="instruct", input=text, include=logprobs, extra_body=script, **fields
    )


def scores(response):
    return [entry.logprob for entry in response.output[0].content[0].logprobs]


def test_a_response_is_stored_listed_and_deleted(sdk, hi):
    messages = [{"role": "developer", "content": "D"}, {"role": "user", "content": "U"}]
    made = respond(sdk, hi, messages, instructions="I", metadata={"a": "b"}, top_logprobs=2)
    assert (made.output_text, made.status, made.metadata) == ("Hi", "completed", {"a": "b"})
    assert sdk.responses.retrieve(made.id) == made
    items = sdk.responses.input_items.list(made.id, limit=1)
    assert [(item.role, item.content[0].text) for item in items] == [
        ("user", "U"),
        ("developer", "D"),
    ]
    assert sdk.responses.with_raw_response.delete(made.id).http_response.json()["deleted"]
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(made.id)


def test_the_whole_sequence_of_events(sdk, hi):
    with sdk.responses.stream(model="instruct", input="Hello", extra_body=hi) as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(10))
    assert {event.item_id for event in events[3:8]} == {final.output[0].id}
    assert sdk.responses.retrieve(events[0].response.id).output_text == final.output_text == "Hi"


def test_a_reply_that_is_cut_off_is_incomplete(sdk, hi):
    *_, last = respond(sdk, hi, max_output_tokens=1, stream=True)
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert (last.response.output_text, last.response.incomplete_details.reason) == (
        "H",
        "max_output_tokens",
    )


@pytest.mark.parametrize(
    ("before", "after"), [(None, None), ("A", "A"), ("A", None), ("A", "Bb"), (None, "B")]
)
@pytest.mark.parametrize("store", [True, False])
def test_a_chain_equals_its_history_sent_whole_with_only_the_last_instructions(
    sdk, hi, before, after, store
):
    first = respond(sdk, hi, f"One {before} {after} {store}", instructions=before)
    second = respond(sdk, hi, "Two", instructions=after, previous_response_id=first.id)
    sdk.responses.delete(first.id)
    third = respond(
        sdk, hi, "Three", instructions=after, previous_response_id=second.id, store=store
    )
    user = [
        {"role": "user", "content": text}
        for text in (f"One {before} {after} {store}", "Two", "Three")
    ]
    history = [user[0], *first.output, user[1], *second.output, user[2]]
    whole = respond(sdk, hi | {"cache_prompt": False}, history, instructions=after, store=False)
    assert (scores(third), third.usage.input_tokens) == (scores(whole), whole.usage.input_tokens)
    assert third.usage.input_tokens_details.cached_tokens == second.usage.input_tokens + 2
    if before == after:
        assert second.usage.input_tokens_details.cached_tokens == first.usage.input_tokens + 2


def test_a_chain_keeps_its_salt_and_rereads_for_another_salt_or_model(sdk, hi):
    first = respond(sdk, hi | {"cache_salt": "one"}, "Salted")

    def cached_after(model="instruct", **fields):
        made = sdk.responses.create(
            model=model, input="b", previous_response_id=first.id, extra_body=hi | fields
        )
        return made.usage.input_tokens_details.cached_tokens

    assert cached_after() > first.usage.input_tokens
    assert cached_after(cache_salt="two") == cached_after("base") == 0
    assert cached_after(cache_prompt=False) == cached_after(cache_prompt=False) == 0


def test_streamed_logprobs_are_those_that_are_stored(sdk, hi):
    *_, done, _, _, last = respond(sdk, hi, stream=True, top_logprobs=2)
    assert [entry.logprob for entry in done.logprobs] == scores(last.response) != []
    assert sdk.responses.retrieve(last.response.id) == last.response


def test_a_parent_that_is_not_stored_is_a_400(sdk, client, hi):
    deleted = respond(sdk, hi).id
    sdk.responses.delete(deleted)
    for parent in (respond(sdk, hi, store=False).id, deleted, "resp_none", ""):
        response = client.post("/v1/responses", json={"input": "a", "previous_response_id": parent})
        assert refusal(response) == (400, "previous_response_not_found")


@pytest.mark.parametrize(
    "fields",
    [
        {"input": []},
        {"input": [{"type": "item_reference", "id": "a"}]},
        {"background": True},
        {"conversation": "conv_1"},
        {"session": "a"},
        {"max_output_tokens": 0},
        {"metadata": {"a": 1}},
        {"text": {"format": {"type": "grammar"}}},
        {"n": 2},
        {"truncation": "middle"},
        {"include": ["a"] * 65},
    ],
)
def test_what_cannot_be_done_is_refused(client, fields):
    response = client.post("/v1/responses", json={"input": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
