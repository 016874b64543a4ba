"""Folders from `transformers`: tokenizers and chat templates, held to that library."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from lwt_server.catalog.catalog import Catalog
from lwt_server.errors import ApiError
from lwt_server.text import template_sandbox
from tests.helpers.families import (
    ENDS,
    SPECIAL,
    TEMPLATES,
    byte_level,
    encode_messages,
    say,
    sentencepiece,
    write_mamba,
)
from tests.helpers.sessions import checked, create, log_of, refusal
from tests.helpers.support import complete, scripted, text_of

HELLO = [say("user", "Hello")]
texts = st.lists(st.sampled_from([*"ab <|[\n é😊", "Hi", "e\u0301", "\ufdd0"])).map("".join)
hostile = st.lists(st.sampled_from([*SPECIAL, "<", "[", "a", " "]), min_size=1).map("".join)


@pytest.fixture(scope="module")
def catalog(family_folder, tmp_path_factory):
    return Catalog(list(map(str, family_folder.iterdir())), tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module", params=TEMPLATES)
def model(catalog, request):
    return catalog.find(request.param)


@pytest.fixture(scope="module")
def theirs(model):
    return PreTrainedTokenizerFast.from_pretrained(model.folder)


def rendered(theirs, messages):
    return theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def conversation_of(contents, system=None):
    turns = [say(("user", "assistant")[i % 2], text) for i, text in enumerate(contents)]
    return turns if system is None else [say("system", system), *turns]


def says_hi(model):
    """Fields for the reply "Hi" as the model would write it, and then an end of turn."""
    text = model.chat_template.reply_padding.decode() + "Hi"
    tokens = model.vocabulary.encode(text, special_tokens=False, continues=True)
    return {"model": model.name, **scripted([*tokens, ENDS["tokenizer_config.json"]])}


@given(st.none() | texts, st.lists(texts, min_size=1, max_size=5))
def test_messages_get_the_ids_of_transformers(model, theirs, system, contents):
    messages = conversation_of(contents, system)
    assert encode_messages(messages, model, True) == rendered(theirs, messages)


@given(st.lists(hostile, min_size=1, max_size=3))
def test_special_text_in_a_message_stays_text(model, contents):
    def special(contents):
        tokens = encode_messages(conversation_of(contents), model, True)
        return [token for token in tokens if token < len(SPECIAL)], model.vocabulary.spell(tokens)

    tokens, text = special(contents)
    assert tokens == special(["x"] * len(contents))[0]
    assert all(content.strip().encode() in text for content in contents)


@given(texts)
def test_a_text_that_continues_another_gains_no_space(catalog, text):
    for name in ("llama", "zephyr"):
        vocabulary = catalog.find(name).vocabulary
        assert vocabulary.spell(vocabulary.encode(text, False, continues=True)) == text.encode()


def test_every_token_has_its_own_label(model):
    assert len(set(model.vocabulary.labels)) == model.config.vocab_size


def test_a_prompt_gets_the_ids_of_transformers_and_is_echoed_as_written(families, model, theirs):
    prompt, session = "ab Hi😊", create(families, model=model.name)
    scoring = {"echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = complete(families, session=session, prompt=prompt, **scoring)["choices"]
    tokens = checked(families.post("/tokenize", json={"model": model.name, "prompt": prompt}))
    assert log_of(families, session) == tokens["tokens"] == theirs.encode(prompt)
    assert choice["text"] == prompt
    assert choice["logprobs"]["text_offset"][-5:] == [2, 5, 5, 5, 5]
    body = {"model": model.name, "tokens": theirs.encode(prompt, add_special_tokens=False)}
    assert checked(families.post("/detokenize", json=body))["prompt"] == prompt


@pytest.mark.parametrize("stop", [None, "i"])
def test_session_turns_add_up_to_the_whole_conversation(families, model, theirs, stop):
    session, history = create(families, model=model.name), []
    system = None if model.name == "mistral" else "Be brief"
    for new in (conversation_of(["a"], system), HELLO, conversation_of(["b", "ab", "a"])):
        body = says_hi(model) | {"session": session, "messages": new, "stop": stop}
        (choice,) = checked(families.post("/v1/chat/completions", json=body))["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (
            "H" if stop else "Hi",
            "stop",
        )
        history += [*new, say("assistant", choice["message"]["content"])]
    log, whole = log_of(families, session), rendered(theirs, history + HELLO)
    spell = model.vocabulary.spell
    assert spell(log + encode_messages(HELLO, model, False)) == spell(whole)


def test_responses_add_up_to_the_whole_conversation(families, model, theirs):
    previous, history, usages = None, [], []
    for instructions in ("Be brief", "Be brief", "Be kind", None, None):
        history += HELLO
        body = {"input": "Hello", "instructions": instructions, "previous_response_id": previous}
        reply = checked(
            families.post("/v1/responses", json=body | says_hi(model) | {"top_logprobs": 1})
        )
        prompt = rendered(theirs, [say("system", instructions)] * bool(instructions) + history)
        cold = complete(families, prompt=prompt, logprobs=0, cache_prompt=False, **says_hi(model))
        (part,) = reply["output"][0]["content"]
        expected = cold["choices"][0]["logprobs"]["token_logprobs"][0]
        assert part["logprobs"][0]["logprob"] == pytest.approx(expected, abs=1e-4)
        assert reply["usage"]["input_tokens"] == len(prompt)
        assert "earlier_messages" not in reply
        if previous:
            checked(families.delete(f"/v1/responses/{previous}"))
        previous = reply["id"]
        history.append(say("assistant", part["text"]))
        usages.append(reply["usage"])
    assert usages[-1]["input_tokens_details"]["cached_tokens"] >= usages[-2]["input_tokens"] - 1


def test_a_response_does_not_go_on_in_another_format(families):
    first = checked(families.post("/v1/responses", json={"model": "llama", "input": "a"}))
    body = {"model": "untemplated", "input": "a", "previous_response_id": first["id"]}
    assert "another chat format" in families.post("/v1/responses", json=body).text


def test_a_templates_refusal_is_a_400(families):
    body = {"model": "llama", "messages": HELLO * 2, "stream": True}
    response = families.post("/v1/chat/completions", json=body)
    assert refusal(response) == (400, "chat_template_error")
    assert "Roles must alternate" in response.text


@pytest.mark.parametrize("end", ENDS.values(), ids=ENDS)
def test_every_end_of_turn_ends_a_reply(families, catalog, end):
    a, b = catalog.find("chatml").vocabulary.encode("ba", False)
    fields = {"model": "chatml", "prompt": "a", "max_tokens": 3, **scripted([a, end, b])}
    assert text_of(families, **fields) == "b"
    assert text_of(families, ignore_eos=True, **fields) == "ba"


@pytest.mark.parametrize("name", ["chatml", "mistral"])
def test_json_is_enforced(families, name):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a Hi", "é"]}}}
    body = {"model": name, "messages": HELLO, "response_format": schema}
    (choice,) = checked(families.post("/v1/chat/completions", json=body))["choices"]
    assert json.loads(choice["message"]["content"]) in ("a Hi", "é")


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>b"])
def test_a_special_token_that_ends_no_turn_can_be_a_stop(families, catalog, stop):
    script = catalog.find("chatml").vocabulary.encode("a<|im_start|>bc", special_tokens=True)
    fields = scripted(script) | {"model": "chatml", "prompt": "a", "max_tokens": 4}
    assert (text_of(families, **fields), text_of(families, stop=stop, **fields)) == ("abc", "a")


def test_a_completion_can_leave_bos_out(families):
    fields = {"model": "untemplated", "prompt": "a", "max_tokens": 0}
    plain, bare = (complete(families, add_special_tokens=add, **fields) for add in (True, False))
    assert bare["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] - 1


def test_without_a_template_messages_are_alpaca_after_bos(catalog):
    model = catalog.find("untemplated")
    text = model.vocabulary.spell(encode_messages(conversation_of("aba"), model, True))
    turn = b"### Instruction:\na\n\n### Response:\n"
    assert text == b"<s>" + turn + b"b\n\n" + turn


def test_an_lwt_ignores_what_other_tools_left_in_its_folder(base_folder, tmp_path):
    folder = shutil.copytree(base_folder, tmp_path / "model")
    sentencepiece().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("x")
    model = Catalog([str(folder)], tmp_path).find(None)
    assert (model.chat_template, model.vocabulary.opening) == (None, [])


def with_template(tmp_path, template):
    folder = write_mamba(tmp_path / "model", byte_level, None)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return Catalog([str(folder)], tmp_path).find(None)


def test_of_a_list_of_templates_the_default_is_taken(tmp_path):
    listed = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    model = with_template(tmp_path, listed)
    assert model.vocabulary.spell(encode_messages(HELLO, model, True)) == b"b"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "finish",
        ),
        ("{{ 'a' | center(2 ** 33) }}", "MemoryError"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        ("{{ '' }}", "no text"),
    ],
)
def test_a_bad_template_fails_alone(tmp_path, catalog, monkeypatch, template, message):
    monkeypatch.setattr(template_sandbox, "MAX_SECONDS", 0.3)
    with pytest.raises(ApiError, match=message):
        encode_messages(HELLO, with_template(tmp_path, template), True)
    assert encode_messages(HELLO, catalog.find("chatml"), True)
