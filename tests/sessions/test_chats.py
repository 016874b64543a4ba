"""Chats under a template that rewrites its past: what the model reads, and what it reads again."""

import json
import uuid

import jinja2
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from benchmarks.agent_loop import REWRITING_TEMPLATE
from lwt_engine.shared.settings import PAGE_SIZE
from tests.helpers.families import say, write_tiny
from tests.helpers.sessions import (
    cached,
    checked,
    create,
    export,
    fork,
    log_of,
    refusal,
    serving,
    sql,
)
from tests.helpers.support import complete, eventually
from tests.sessions.test_sessions import edited

MODELS = "qwen3_5", "llama", "mamba2"
WAYS = "resent", "session", "responses"
SYSTEM = say("system", "Be brief. " * (PAGE_SIZE // 8))
END = "<|endoftext|>\n"
JINJA = jinja2.Environment()
JINJA.filters["tojson"] = json.dumps
TEMPLATE = JINJA.from_string(REWRITING_TEMPLATE)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("chats")
    return [write_tiny(root / name, name, REWRITING_TEMPLATE) for name in MODELS]


def prepared(client, folders):
    tokenizer = Tokenizer.from_file(str(folders[0] / "tokenizer.json"))
    client.encode = lambda text: tokenizer.encode(text).ids
    return client


@pytest.fixture(scope="module")
def chats(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    with serving(root, *folders, write_tiny(root / "alpaca", "lwt"), "--slots=2") as client:
        yield prepared(client, folders)


def tool_step(result, reasoning=""):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    asking = say("assistant", "") | {"reasoning_content": reasoning, "tool_calls": [call]}
    return [asking, say("tool", result) | {"tool_call_id": "c"}]


def items_of(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": "c", "output": message["content"]}]
    if "tool_calls" not in message:
        return [message]
    thought = [{"type": "reasoning_text", "text": message["reasoning_content"]}]
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    return [{"type": "reasoning", "summary": [], "content": thought}, call]


def text_of(messages, prompt=True, thinks=False):
    messages = json.loads(json.dumps(messages).replace('"arguments": "{}"', '"arguments": {}'))
    return TEMPLATE.render(messages=messages, add_generation_prompt=prompt, enable_thinking=thinks)


class Chat:
    """Each reply is `aa`: the answer or, if it thinks, reasoning that is cut off."""

    def __init__(self, client, model, way, thinks=False, sends_reasoning=True):
        self.client, self.model, self.way, self.salt = client, model, way, uuid.uuid4().hex
        self.thinks, self.sends_reasoning = thinks, sends_reasoning
        self.history, self.previous, self.session = [], None, None
        if way == "session":
            self.session = create(client, model=model, cache_salt=self.salt)

    def send(self, *new, headers=None):
        """Returns how many tokens were not read again."""
        self.history += new
        (letter,) = self.client.encode("a")
        body = {"model": self.model, "logit_bias": {letter: 100}, "top_logprobs": 2}
        body["chat_template_kwargs"] = {"enable_thinking": self.thinks}
        body |= {} if self.session else {"cache_salt": self.salt}
        if self.way == "responses":
            body |= {"input": [item for message in new for item in items_of(message)]}
            body |= {"previous_response_id": self.previous, "max_output_tokens": 2}
            reply = checked(self.client.post("/v1/responses", json=body))
            self.previous, usage = reply["id"], reply["usage"]
            read, skipped = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
            scored = self.thinks or reply["output"][-1]["content"][0]["logprobs"]
        else:
            body |= {"messages": new if self.session else self.history, "session": self.session}
            body |= {"max_tokens": 2, "logprobs": True}
            reply = checked(self.client.post("/v1/chat/completions", json=body, headers=headers))
            read, skipped = reply["usage"]["prompt_tokens"], cached(reply)
            scored = self.thinks or reply["choices"][0]["logprobs"]["content"]
        self.assert_read(read, scored)
        said = {"content": "", "reasoning_content": "aa" * self.sends_reasoning}
        self.history.append(say("assistant", "aa") | (said if self.thinks else {}))
        return skipped

    def assert_read(self, count, scored):
        tokens = self.client.encode(text_of(self.history, thinks=self.thinks))
        assert count == len(tokens)
        if self.session:
            assert log_of(self.client, self.session) == tokens + self.client.encode("aa")
        if not self.thinks:
            fields = {"cache_prompt": False, "logprobs": 2, "max_tokens": 1}
            cold = complete(self.client, model=self.model, prompt=tokens, **fields)
            expected = sorted(cold["choices"][0]["logprobs"]["top_logprobs"][0].values())[-2:]
            actual = sorted(top["logprob"] for top in scored[0]["top_logprobs"])
            assert actual == pytest.approx(expected, abs=2e-3)

    def before_last_reply(self):
        return len(self.client.encode(text_of(self.history[:-1], prompt=False)))


texts = st.text("ab \né", min_size=1, max_size=8)
questions = texts.map(lambda text: [say("user", text)])
turns = st.lists(questions | st.builds(tool_step, texts, st.sampled_from(["", "Hm"])), max_size=4)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=4, deadline=None, derandomize=True, phases=[Phase.generate])
@given(has_system=st.booleans(), first=questions, later=turns)
def test_the_model_reads_what_the_template_gives_by_all_three_ways(
    chats, model, has_system, first, later
):
    for way in WAYS:
        chat = Chat(chats, model, way)
        chat.send(*([SYSTEM] if has_system else []), *first)
        question = chat.before_last_reply()
        for new in later:
            assert chat.send(*new) >= question
            if new[0]["role"] == "user":
                question = chat.before_last_reply()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("way", "sends"), [*((way, True) for way in WAYS), ("resent", False)])
def test_a_loop_reads_only_its_last_step_and_a_question_only_the_loop(chats, model, way, sends):
    chat = Chat(chats, model, way, thinks=True, sends_reasoning=sends)
    assert chat.send(SYSTEM, say("user", "One")) == 0
    for _ in range(2):
        question = chat.before_last_reply()
        for step in range(3):
            last_step = chat.before_last_reply()
            assert chat.send(*tool_step(f"Result {step}", "Hm" * sends)) >= last_step
        assert chat.send(say("user", "More")) >= question


@pytest.mark.parametrize("way", WAYS)
def test_the_second_question_under_a_system_message_hits_the_cache(chats, way):
    first, second = Chat(chats, "qwen3_5", way), Chat(chats, "qwen3_5", "resent")
    first.send(SYSTEM, say("user", "Why not"))
    second.salt = first.salt
    assert second.send(SYSTEM, say("user", "How")) > len(SYSTEM["content"])


@pytest.mark.parametrize("model", MODELS)
def test_forks_replays_and_imports_go_on_as_chats(chats, model):
    chat, key = Chat(chats, model, "session"), {"Idempotency-Key": "step"}
    chat.send(SYSTEM, say("user", "One"))
    question, history = chat.before_last_reply(), list(chat.history)
    for _ in "first", "replayed":
        chat.history = list(history)
        chat.send(*tool_step("Result", "Hm"), headers=key)
    moved = checked(chats.post("/v1/sessions/import", content=export(chats, chat.session)))
    assert moved["turns"] == 2
    history = list(chat.history)
    for number, session in enumerate([fork(chats, chat.session), moved["id"], chat.session]):
        chat.session, chat.history = session, list(history)
        assert chat.send(say("user", f"{number}?")) >= question


def test_a_session_that_starts_from_anothers_snapshots_keeps_them(chats):
    for model in MODELS:
        other, chat = Chat(chats, model, "resent"), Chat(chats, model, "session")
        other.salt = chat.salt
        for each in other, chat:
            each.send(SYSTEM, say("user", "One"))
        moved = chats.post("/v1/sessions/import", content=export(chats, chat.session))
        chat.session, question = checked(moved)["id"], chat.before_last_reply()
        assert chat.send(say("user", "Two")) == question


def turn(client, session, *messages, **fields):
    (letter,) = client.encode("a")
    body = {"session": session, "messages": messages, "max_tokens": 2, "logit_bias": {letter: 100}}
    body["chat_template_kwargs"] = {"enable_thinking": False}
    return checked(client.post("/v1/chat/completions", json=body | fields))


def test_a_raw_turn_freezes_all_before_it_and_a_system_message_may_follow(chats):
    session, one, two = create(chats, model="qwen3_5"), say("user", "One"), say("user", "Two")
    turn(chats, session, one)
    complete(chats, session=session, prompt="A document", max_tokens=0)
    frozen = text_of([one]) + "aaA document" + END
    turn(chats, session, SYSTEM, one)
    moved = checked(chats.post("/v1/sessions/import", content=export(chats, session)))["id"]
    whole = frozen + text_of([SYSTEM, one, say("assistant", "aa"), two]) + "aa"
    for each in session, moved:
        assert cached(turn(chats, each, two)) > len(SYSTEM["content"])
        assert checked(chats.get(f"/v1/sessions/{each}/text"))["text"] == whole


def test_loading_adds_no_reply_and_a_continued_message_stays_one(chats):
    session, one = create(chats, model="qwen3_5"), say("user", "One")
    turn(chats, session, SYSTEM, max_tokens=0)
    reply = turn(chats, session, one, say("assistant", "b"), continue_final_message=True)
    assert cached(reply) > len(SYSTEM["content"])
    turn(chats, session, one, max_tokens=0)
    whole = text_of([SYSTEM, one, say("assistant", "baa"), one], prompt=False)
    assert log_of(chats, session) == chats.encode(whole)


def test_an_alpaca_preamble_is_loaded_without_a_response_and_cached_at_once(chats):
    session, one = create(chats, model="alpaca"), say("user", "One")
    turn(chats, session, SYSTEM, max_tokens=0)
    loaded = turn(chats, session, one)
    first, second = (
        turn(chats, None, SYSTEM, question, model="alpaca", cache_salt="preamble")
        for question in (one, say("user", "Two"))
    )
    assert loaded["usage"]["prompt_tokens"] == first["usage"]["prompt_tokens"]
    assert cached(first) == 0
    assert cached(second) > len(SYSTEM["content"])


def test_a_continued_response_lists_its_input_as_it_was_sent(chats):
    body = {"model": "qwen3_5", "input": [say("user", "One"), say("assistant", "b")]}
    body |= {"continue_final_message": True, "max_output_tokens": 2}
    made = checked(chats.post("/v1/responses", json=body))
    items = checked(chats.get(f"/v1/responses/{made['id']}/input_items?order=asc"))["data"]
    assert [item["content"][0]["text"] for item in items] == ["One", "b"]


def test_an_export_with_bad_messages_is_refused(chats):
    turn(chats, session := create(chats, model="mamba2"), say("user", "One"))
    data = edited(export(chats, session), {"messages": lambda messages: messages[:-1]})
    response = chats.post("/v1/sessions/import", content=data)
    assert refusal(response) == (400, "invalid_export")
    assert "`messages`" in response.text


@pytest.mark.slow
def test_the_stored_snapshots_are_those_that_the_next_turn_can_use(folders, tmp_path):
    cases = []
    with serving(tmp_path, *folders, "--slots=2") as client:
        for model in MODELS:
            for way in "session", "responses":
                for goes_on in True, False:
                    chat = Chat(prepared(client, folders), model, way, thinks=True)
                    chat.send(SYSTEM, say("user", "One"))
                    chat.send(say("user", "Two"))
                    question = chat.before_last_reply()
                    chat.send(*tool_step("First", "Hm"))
                    chat.send(*tool_step("Second", "Hm"))
                    cases.append((chat, question, goes_on))
        # Two for a session, and one for each response.
        expected = [(2 * len(MODELS) * (2 + 4),)]
        eventually(lambda: sql(tmp_path, "SELECT count(*) FROM snapshots") == expected)
        client.process.kill()
    with serving(tmp_path, *folders, "--slots=2") as client:
        for chat, question, goes_on in cases:
            chat.client, last_step = prepared(client, folders), chat.before_last_reply()
            if goes_on:
                assert chat.send(*tool_step("Third")) == last_step
            assert chat.send(say("user", "Three")) == question
