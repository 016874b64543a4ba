"""Sessions and cache hits through the API, on the shared server."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import safetensors.numpy

from lwt_server.sessions.export_format import checksum
from tests.helpers.sessions import (
    RETRY,
    assert_continues,
    cached,
    checked,
    create,
    delete,
    export,
    fork,
    log_of,
    refusal,
)
from tests.helpers.support import EOS, complete, encode, scripted, stream, text_of

ENDLESS = {"prompt": "a", "max_tokens": 250_000, "ignore_eos": True}
WORD = 300
"""The token " aabr"."""


def test_a_session_is_created_read_and_deleted(client):
    made = checked(client.post("/v1/sessions", json={"id": "me@home:1", "model": "instruct"}))
    assert made.items() >= {"id": "me@home:1", "model": "instruct", "turns": 0, "tokens": 0}.items()
    assert checked(client.get("/v1/sessions/me@home:1")) == made
    again = client.post("/v1/sessions", json={"id": "me@home:1"})
    assert (refusal(again), again.headers["x-should-retry"]) == ((409, "session_exists"), "false")
    delete(client, "me@home:1")
    for response in (
        client.get("/v1/sessions/me@home:1"),
        client.delete("/v1/sessions/me@home:1"),
        client.post("/v1/sessions/me@home:1/fork"),
        client.get("/v1/sessions/me@home:1/export"),
        client.post("/v1/completions", json={"session": "me@home:1", "prompt": "a"}),
        client.post("/v1/completions", json={"session": "", "prompt": "a", "stream": True}),
    ):
        assert refusal(response) == (404, "session_not_found")
    assert checked(client.post("/v1/sessions"))["model"] == "base"


@pytest.mark.parametrize("bad", ["", "a/b", "..", "a b", "é", "a\n", "x" * 129, 5])
def test_an_id_that_no_path_could_hold_is_refused(client, bad):
    assert client.post("/v1/sessions", json={"id": bad}).json()["error"]["param"] == "id"


def test_pages_survive_deleting_as_one_goes(client):
    made, seen, query = [create(client) for _ in range(5)], [], {"limit": 2}
    while True:
        page = checked(client.get("/v1/sessions", params=query))
        for session in page["data"]:
            seen.append(session["id"])
            delete(client, session["id"])
        if not page["has_more"]:
            break
        query["after"] = page["last_id"]
    assert [session for session in seen if session in made] == made[::-1]
    assert checked(client.get("/v1/sessions"))["data"] == []


def test_a_turn_reads_only_its_new_text(client, base_folder):
    session = create(client)
    first = complete(client, session=session, prompt="Only read.", max_tokens=0)
    assert (first["choices"][0]["text"], log_of(client, session)) == (
        "",
        encode(base_folder, "Only read."),
    )
    second = complete(client, session=session, prompt=[5, 6], max_tokens=8, ignore_eos=True)
    assert (second["usage"]["prompt_tokens"], cached(second)) == (12, 9)
    assert cached(assert_continues(client, base_folder, session, log_of(client, session))) == 19
    assert checked(client.get(f"/v1/sessions/{session}")).items() >= {("turns", 3), ("tokens", 23)}


def test_an_empty_prompt_goes_on_where_the_reply_ended(client):
    session, greedy = create(client), {"temperature": 0, "logit_bias": {WORD: 3}, "logprobs": 0}
    parts = [complete(client, session=session, prompt=p, max_tokens=5, **greedy) for p in ("a", "")]
    whole = complete(client, prompt="a", max_tokens=10, **greedy)
    scores = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in (*parts, whole)]
    assert scores[0] + scores[1] == scores[2]


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"logit_bias": {WORD: 100}, "stop": "r aabr aa"}, " aab"),
        ({"logit_bias": {WORD: 100}, "stop": " aabr", "min_tokens": 2}, " aabr aabr"),
        ({"logit_bias": {WORD: 100}, "stop": "br", "max_tokens": 1}, " aa"),
        ({"logit_bias": {WORD: 50, EOS: 100}, "min_tokens": 1}, " aabr"),
        ({"logit_bias": {EOS: 100}}, ""),
    ],
)
def test_the_log_holds_what_the_client_saw(client, base_folder, fields, shown):
    session = create(client)
    assert text_of(client, session=session, prompt=[5, 6], **fields) == shown
    log, words = log_of(client, session), shown.count(" aabr")
    assert log == [5, 6, *[WORD] * words, *encode(base_folder, shown[5 * words :])]
    assert_continues(client, base_folder, session, log)


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("cuts", [[1, 4], [3, 2], [1, 1, 1, 1, 1], [2, 0, 3]])
def test_a_character_that_a_turn_cuts_opens_the_next(client, base_folder, cuts, is_imported):
    tokens, session, texts = encode(base_folder, "😊!"), create(client), []
    complete(client, session=session, prompt="a", max_tokens=0)
    for count in cuts:
        says, tokens = scripted(tokens[:count]), tokens[count:]
        texts.append(text_of(client, session=session, prompt="", max_tokens=count, **says))
        if is_imported:
            data = export(client, session, state=False)
            session = checked(client.post("/v1/sessions/import", content=data))["id"]
    assert "".join(texts) == "😊!"
    assert checked(client.get(f"/v1/sessions/{session}/text"))["text"] == "a😊!"


def test_an_echo_or_a_stop_string_may_follow_a_cut_character(client, base_folder):
    *opening, last, mark = encode(base_folder, "😊!")
    complete(client, session=(session := create(client)), prompt=opening, max_tokens=0)
    read = {"echo": True, "max_tokens": 0}
    assert text_of(client, session=fork(client, session), prompt=[last, mark], **read) == "😊!"
    assert text_of(client, session=fork(client, session), prompt="b", **read) == "b"
    assert (
        text_of(client, session=session, prompt="", stop="br", **scripted([last, WORD])) == "😊 aa"
    )
    assert checked(client.get(f"/v1/sessions/{session}/text"))["text"] == "😊 aa"


def test_instructions_follow_one_another(client, instruct_folder):
    session, reply = create(client, model="instruct"), {"logit_bias": {EOS: 100}}
    for prompt in ("One", "Two"):
        assert complete(client, session=session, prompt=prompt, **reply)["model"] == "instruct"
    turn = "### Instruction:\n{}\n\n### Response:\n".format
    assert log_of(client, session) == encode(instruct_folder, f"{turn('One')}\n\n{turn('Two')}")


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"prompt": ["a", "b"]},
        {"model": "instruct"},
        {"store": False},
        {"cache_prompt": False},
        {"cache_salt": "x"},
    ],
)
def test_what_a_turn_cannot_do_is_refused(client, fields):
    session = create(client)
    error = client.post("/v1/completions", json={"session": session, "prompt": "a"} | fields).json()
    assert error["error"]["param"] == next(iter(fields))
    assert complete(client, session=session, prompt="a")["usage"]["prompt_tokens"] == 1


def test_forks_go_their_own_ways_and_outlive_their_parent(client, base_folder):
    parent = create(client)
    complete(client, session=parent, prompt="The trunk", max_tokens=4, ignore_eos=True)
    trunk, child = log_of(client, parent), fork(client, parent)
    assert_continues(client, base_folder, parent, trunk, [1, 2])
    delete(client, parent)
    assert cached(assert_continues(client, base_folder, child, trunk)) == len(trunk) - 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_repeated_key_returns_the_stored_turn(server, client, streamed):
    # Not the strict client, whose types do not admit an echo's first logprob.
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    session, key = create(client), {"Idempotency-Key": "k"}
    fields = {"session": session, "prompt": "ab", "logprobs": 2, "echo": True, "max_tokens": 9}
    first = checked(client.post("/v1/completions", json=fields, headers=key))
    complete(client, session=session, prompt="Later")
    log = log_of(client, session)
    again = sdk.completions.create(
        model=None, prompt="ab", stream=streamed, extra_body=fields, extra_headers=key
    )
    (again,) = again if streamed else [again]
    assert (again.id, again.choices[0].to_dict()) == (first["id"], first["choices"][0])
    other = client.post("/v1/completions", json=fields | {"prompt": "c"}, headers=key)
    assert refusal(other) == (400, "idempotency_key_reused")
    assert log_of(client, session) == log


def test_a_retry_without_a_key_appends_nothing(client):
    def post(headers, **fields):
        return client.post("/v1/completions", json=body | fields, headers=headers)

    body = {"session": create(client), "prompt": [5], "max_tokens": 0}
    checked(post(RETRY))
    for retry in post(RETRY), post(RETRY, stream=True):
        assert refusal(retry) == (409, "turn_already_stored")
        assert retry.headers["x-should-retry"] == "false"
    assert log_of(client, body["session"]) == [5]
    # The same again on purpose; with a key of its own; and a retry of what never arrived.
    checked(post({"x-stainless-retry-count": "0"}))
    checked(post(RETRY | {"Idempotency-Key": "new"}))
    checked(post(RETRY, prompt=[6]))
    assert log_of(client, body["session"]) == [5, 5, 5, 6]


def test_a_second_turn_is_a_409_and_a_disconnect_changes_nothing(client, base_folder):
    session = create(client)
    complete(client, session=session, prompt=[5, 6], max_tokens=0)
    body, key = ENDLESS | {"session": session, "stream": True}, {"Idempotency-Key": "k"}
    with client.stream("POST", "/v1/completions", json=body, headers=key):
        for headers, retry in (({}, "false"), (key, "true")):
            second = client.post("/v1/completions", json=body, headers=headers)
            assert refusal(second) == (409, "session_busy")
            assert second.headers["x-should-retry"] == retry
    for _ in range(20):
        with client.stream("POST", "/v1/completions", json=body) as dropped:
            assert dropped.status_code == 200
    assert_continues(client, base_folder, session, [5, 6])


def test_a_session_deleted_during_a_turn_stays_deleted(client):
    session = create(client)
    body = ENDLESS | {"session": session, "stream": True, "max_tokens": 20_000}
    with client.stream("POST", "/v1/completions", json=body) as response:
        delete(client, session)
        complete(client, session=create(client, id=session), prompt=[5], max_tokens=0)
        *_, error, _, _ = response.read().decode().split("\n\n")
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "session_not_found"
    assert log_of(client, session) == [5]


def test_more_sessions_than_slots_take_turns_at_once(client, base_folder):
    def converse(index):
        session = create(client)
        for _ in range(3):
            stream(client, session=session, prompt=[index + 1], max_tokens=3)
        assert_continues(client, base_folder, session, log_of(client, session))

    with ThreadPoolExecutor(40) as pool:
        list(pool.map(converse, range(40)))


def test_a_client_that_resends_its_history_hits_the_cache(client):
    def ask(prompt, **fields):
        return complete(client, prompt=prompt, max_tokens=3, logit_bias={WORD: 100}, **fields)

    system = [311, 12, 13]
    assert [cached(ask([*system, question, 5])) for question in (21, 22, 23)] == [0, 0, 3]
    history = [*system, 21, 5, WORD, WORD, WORD, 6]
    assert cached(ask(history, cache_prompt=False)) == cached(ask(history, cache_salt="s")) == 0
    assert cached(ask(history, model="instruct")) == 0
    assert ask(history, n=2)["usage"] == {
        "prompt_tokens": 9,
        "completion_tokens": 6,
        "total_tokens": 15,
        "prompt_tokens_details": {"cached_tokens": 7},
    }


def edited(data, tensors=(), **metadata):
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    old = safetensors.numpy.load(data)
    new = {name: change(old.get(name)) for name, change in dict(tensors).items()}
    metadata = {name: value for name, value in (header | metadata).items() if name != "checksum"}
    return safetensors.numpy.save(old | new, metadata | {"checksum": checksum(metadata, old | new)})


@pytest.fixture(scope="module")
def exported(client):
    session = create(client)
    complete(client, session=session, prompt=[31, 32, 33, 34], max_tokens=0)
    return export(client, session)


def test_an_imported_state_serves_no_other_session(client, base_folder, exported):
    log, greedy = [31, 32, 33, 34], {"max_tokens": 1, "temperature": 0, "logprobs": 0}
    forged = edited(exported, {"state": lambda state: -5 * state})
    liar, honest = (
        checked(client.post("/v1/sessions/import", content=data))["id"]
        for data in (forged, exported)
    )
    told = complete(client, session=liar, prompt=[7], **greedy)["choices"]
    assert cached(assert_continues(client, base_folder, honest, log)) == 3
    truth = complete(client, prompt=[*log, 7], cache_prompt=False, **greedy)["choices"]
    assert complete(client, prompt=[*log, 7], **greedy)["choices"] == truth != told


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "not a session export"),
        (lambda data: b"--boundary\r\n" + data, "--data-binary"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: safetensors.numpy.save({"embed": np.zeros(3)}), "not a session export"),
        (lambda data: edited(data, version="3"), "format 3"),
        (lambda data: data[:9000] + bytes(5000) + data[14000:], "damaged"),
        (lambda data: data[:-4] + bytes(4), "damaged"),
        (lambda data: data.replace(b'"consumed":"3"', b'"consumed":"2"'), "damaged"),
        (lambda data: data.replace(b'"version":"2"', b'"version":"1"'), "damaged"),
        (lambda data: data.replace(b'"checksum"', b'"checksun"'), "damaged"),
        (lambda data: edited(data, tokenizer="0"), "another tokenizer"),
        (lambda data: edited(data, consumed="5"), "other tokens"),
        (lambda data: edited(data, {"tokens": lambda t: t + 300}), "token ids"),
        (lambda data: edited(data, {"tokens": lambda t: -t}), "token ids"),
        (lambda data: edited(data, {"tokens": lambda t: t.astype(float)}), "int32"),
        (lambda data: edited(data, {"state": lambda s: s[:1]}), "shape"),
        (lambda data: edited(data, {"state": lambda s: s.astype(np.float16)}), "float32"),
        (lambda data: edited(data, {"state": lambda s: s + np.inf}), "infinity"),
        (lambda data: edited(data, {"extra": lambda _: np.zeros(1)}), "nothing else"),
    ],
)
def test_a_bad_import_is_refused_with_its_cause(client, exported, change, cause):
    response = client.post("/v1/sessions/import?id=bad", content=change(exported))
    assert refusal(response) == (400, "invalid_export")
    assert cause in response.json()["error"]["message"]
    assert client.get("/v1/sessions/bad").status_code == 404


def test_a_state_of_other_weights_is_left_out_of_an_import(client, base_folder, exported):
    other = edited(exported, {"state": lambda state: -5 * state}, weights="0")
    session = checked(client.post("/v1/sessions/import", content=other))
    assert session["model"] == "base"
    assert cached(assert_continues(client, base_folder, session["id"], [31, 32, 33, 34])) == 0


def test_a_session_has_a_longest_length(client, exported):
    def with_tokens(count):
        data = edited(exported, {"tokens": lambda _: np.ones(count, np.int32)})
        return client.post("/v1/sessions/import", content=data)

    session = checked(with_tokens(2**22))["id"]
    turn = client.post("/v1/completions", json={"session": session, "prompt": "a"})
    assert refusal(turn) == (400, "context_length_exceeded")
    assert (with_tokens(2**22 + 1).status_code, with_tokens(9 << 20).status_code) == (400, 413)
    delete(client, session)


def test_logits_that_are_not_finite_fail_only_their_request(client, exported):
    huge = edited(exported, {"state": lambda state: np.full_like(state, 3e38)})
    session = checked(client.post("/v1/sessions/import", content=huge))["id"]
    with client.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as other:
        lines = other.iter_lines()
        for fields in ({}, {"logprobs": 1}, {"logprobs": 1, "echo": True, "max_tokens": 0}):
            response = client.post(
                "/v1/completions", json={"session": session, "prompt": "ab"} | fields
            )
            assert (response.status_code, "not finite" in response.text) == (500, True)
        assert not any("error" in next(lines) for _ in range(2000))
    assert log_of(client, session) == [31, 32, 33, 34]
