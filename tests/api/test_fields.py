"""A field that changes the meaning is honoured or refused, and a harmless one is ignored."""

import json
import uuid

import pytest

from lwt_server.schema.completions import CompletionBody
from lwt_server.schema.messages import ChatBody
from tests.helpers.sessions import cached, checked, create, log_of
from tests.helpers.support import EOS, complete, encode, scripted, text_of

ROUTES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/responses": {"input": "a"},
}
SENT_BY_DEFAULT = {
    "use_beam_search": False, "length_penalty": 1.0, "skip_special_tokens": True, "bad_words": [],
    "spaces_between_special_tokens": True, "include_stop_str_in_output": False, "priority": 0,
    "guided_json": None, "guided_choice": [], "guided_regex": "", "structured_outputs": {},
    "grammar": "", "json_schema": {}, "mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0,
    "dry_multiplier": 0.0, "dry_base": 1.75, "xtc_probability": 0, "xtc_threshold": 0.1,
    "top_n_sigma": -1, "n_probs": 0, "n_predict": -1, "id_slot": -1, "repeat_last_n": 64,
    "max_new_tokens": 3, "do_sample": True, "best_of": 1, "lora_path": None, "keep_alive": "5m",
    "options": {"num_ctx": 4096}, "format": "", "modalities": ["text"], "session_id": None,
}  # fmt: skip


@pytest.mark.parametrize("route", ROUTES)
def test_what_clients_send_by_default_is_ignored(client, route):
    body = ROUTES[route] | {"seed": 1, "max_tokens": 3, "ignore_eos": True, "cache_prompt": False}
    plain, busy = (checked(client.post(route, json=b)) for b in (body, body | SENT_BY_DEFAULT))
    assert busy["usage"] == plain["usage"]
    assert 3 in (busy["usage"].get("completion_tokens"), busy["usage"].get("output_tokens"))
    assert busy.get("choices") == plain.get("choices")


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "a"'},
        {"guided_grammar": "start: /a/"},
        {"json_schema": {"type": "null"}},
        {"format": "json"},
        {"regex": "a"},
        {"session_id": "mine"},
        {"sessionId": "mine"},
        {"maxTokens": 5},
        {"stop_strings": ["a"]},
        {"badWords": ["a"]},
        {"n_predict": 5},
        {"stop_sequences": ["a"]},
        {"use_beam_search": True},
        {"allowed_token_ids": [1]},
        {"mirostat": 2},
        {"typical_p": 0.9},
        {"prompt_logprobs": 0},
        {"skip_special_tokens": False},
        {"include_stop_str_in_output": True},
        {"continue_final_message": True},
        {"do_sample": False},
        {"system": "Be brief."},
        {"options": {"temperature": 0}},
        {"extra_body": {"guided_choice": ["a"]}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_another_servers_field_is_not_dropped(client, fields):
    for route, body in ROUTES.items():
        response = client.post(route, json=body | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("/v1/completions", {"session_id": "a"}, "called 'session'"),
        ("/v1/completions", {"top_logprobs": 2}, "called 'logprobs'"),
        ("/v1/chat/completions", {"previous_response_id": "a"}, "called 'session'"),
        ("/v1/chat/completions", {"instructions": "a"}, "does not support"),
        ("/v1/chat/completions", {"options": {"num_predict": 2}}, "called 'max_tokens'"),
        ("/v1/responses", {"input": [{"role": "user", "content": "", "images": ["a"]}]}, "only"),
    ],
)
def test_a_refusal_says_what_to_send(client, route, fields, words):
    assert words in client.post(route, json=ROUTES[route] | fields).json()["error"]["message"]


def test_digests_are_those_that_the_first_release_stored():
    completion = {"prompt": "a", "session": "s", "max_tokens": 3, "stop": ["x"], "user": 7}
    completion["response_format"] = {"type": "json_object"}
    chat = ROUTES["/v1/chat/completions"] | {"session": "s", "max_completion_tokens": 3}
    chat["logit_bias"] = {"1": 2}
    for extras in {}, SENT_BY_DEFAULT | {"add_special_tokens": False, "safety_identifier": "a"}:
        assert (
            CompletionBody.model_validate(completion | extras).digest()[:32].hex()
            == "7446caea4e6e6f0c69590705d0cbd21fc36ff10a0bb1e129aafd08c5e1995dcf"
        )
        assert (
            ChatBody.model_validate(chat | extras).digest()[:32].hex()
            == "983af4bba53b646e83782ce64c9b1bddd6a660030d7c3bd37d4e744fc3db0cef"
        )
    guided = [ChatBody.model_validate(chat | {"guided_regex": r}).digest() for r in ("", "a", "b")]
    assert len(set(guided)) == 3


@pytest.mark.parametrize(
    ("method", "path", "body", "name"),
    [
        ("POST", "/v1/sessions", {"ttl": 5}, "ttl"),
        ("POST", "/v1/sessions", {"\ud800" + "a" * 999: 5}, "?" + "a" * 63),
        ("POST", "/v1/sessions?id=a", None, "id"),
        ("POST", "/v1/sessions/{}/fork", {"model": "base"}, "model"),
        ("POST", "/v1/sessions/import?name=a", None, "name"),
        ("POST", "/v1/trace", {"prompt": "a", "modle": "base"}, "modle"),
        ("GET", "/v1/sessions?limt=3", None, "limt"),
        ("GET", "/v1/sessions/{}/export?State=false", None, "State"),
        ("DELETE", "/v1/sessions/{}?dry_run=true", None, "dry_run"),
    ],
    ids=range(9),
)
def test_our_own_routes_name_what_they_do_not_know(client, method, path, body, name):
    session = create(client, ttl=None)
    response = client.request(method, path.format(session), content=body and json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "unknown_parameter", name)
    assert f"'{name}'" in error["message"]
    checked(client.delete(f"/v1/sessions/{session}"))


def test_the_tokenizers_routes_take_extras(client):
    assert checked(client.post("/tokenize?a=1", json={"prompt": "a", "with_pieces": False}))[
        "count"
    ]


def test_a_special_token_stops_a_reply_and_stays_out_of_its_session(client, base_folder):
    a, b = encode(base_folder, "ab")
    fields = scripted([a, EOS, b]) | {"prompt": [5], "ignore_eos": True, "max_tokens": 3}
    assert text_of(client, **fields) == "ab"
    reply = complete(client, **fields, stop="<|endoftext|>", session=(session := create(client)))
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("a", "stop")
    assert log_of(client, session) == [5, a]


@pytest.mark.parametrize("route", ROUTES)
def test_end_users_share_no_snapshots(client, route):
    def is_cached(**fields):
        body = ROUTES[route] | fields | {"max_tokens": 1}
        usage = checked(client.post(route, json=body))["usage"]
        details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
        return details["cached_tokens"] > len(text) // 2

    text, name = uuid.uuid4().hex * 2, uuid.uuid4().hex
    secret = {"prompt": text} if route == "/v1/completions" else {"input": text}
    secret["messages"] = [{"role": "user", "content": text}]
    for own in {"user": name}, {"user": 7}, {"user": {"id": name * 99}}, {"cache_salt": name}, {}:
        assert not is_cached(**secret, **own)
        # A cluster spreads requests.
        assert any(is_cached(**secret, **own) for _ in range(9))
    assert not is_cached(**secret, user=name, safety_identifier="other")
    assert any(is_cached(**secret, user="new", cache_salt=name) for _ in range(30))


def test_a_session_keeps_its_snapshots_whoever_the_user_is(client):
    session = create(client)
    complete(client, session=session, prompt=[5] * 9, max_tokens=0, user="a")
    assert cached(complete(client, session=session, prompt=[6], max_tokens=1, user="b")) == 8
