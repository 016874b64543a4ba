"""Keys, owners, addresses and other sites; and what the log and the metrics hold."""

import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.launch import running_server
from tests.helpers.sessions import cached, checked, create, refusal
from tests.helpers.support import complete, eventually, failed_start

PAGE = "https://app.example"


@pytest.fixture(scope="module")
def keyed(base_folder, tmp_path_factory):
    """Ann's keys are in a file, and Bob's is plain."""
    file = tmp_path_factory.mktemp("keys") / "keys.toml"
    file.write_text("ann = ['key-ann', 'key-ann-2']")
    flags = "--allow-origin", f"{PAGE}/", "--api-keys-file", file, "--device", "cpu", "--slots", "4"
    with running_server(base_folder, *flags, LWT_API_KEYS="key-bob") as server:
        yield server


def holder_of(key, server):
    return httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"})


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer key-an", "Bearer ann", "Basic key-ann", b"Bearer \xe9"]
)
def test_every_route_but_health_needs_a_key(keyed, header):
    headers = {"Authorization": header} if header else {}
    with httpx.Client(base_url=keyed.url, headers=headers) as stranger:
        for path in ("/v1/models", "/metrics", "/openapi.json", "/v1/sessions", "/nowhere"):
            assert refusal(stranger.get(path)) == (401, "invalid_api_key")
        assert stranger.get("/health").status_code == 200


def test_sessions_responses_and_cache_hits_belong_to_their_owner(keyed):
    with holder_of("key-ann", keyed) as ann, holder_of("key-bob", keyed) as bob:
        assert [cached(complete(c, prompt="Mine", max_tokens=1)) for c in (ann, ann, bob)] == [
            0,
            3,
            0,
        ]
        session, made = create(ann), checked(ann.post("/v1/responses", json={"input": "a"}))["id"]
        for method, path, body, status in (
            ("GET", f"/v1/sessions/{session}", None, 404),
            ("GET", f"/v1/sessions/{session}/export", None, 404),
            ("POST", f"/v1/sessions/{session}/fork", None, 404),
            ("POST", "/v1/completions", {"session": session, "prompt": "a"}, 404),
            ("DELETE", f"/v1/sessions/{session}", None, 404),
            ("GET", f"/v1/responses/{made}", None, 404),
            ("GET", f"/v1/responses/{made}/input_items", None, 404),
            ("POST", "/v1/responses", {"previous_response_id": made, "input": "a"}, 400),
            ("DELETE", f"/v1/responses/{made}", None, 404),
        ):
            statuses = [c.request(method, path, json=body).status_code for c in (bob, ann)]
            assert statuses == [status, 200], path
        assert checked(bob.get("/v1/sessions"))["data"] == []
        assert create(ann, id="same") == create(bob, id="same")


def test_an_owners_keys_reach_the_same_data(keyed):
    with holder_of("key-ann", keyed) as old, holder_of("key-ann-2", keyed) as new:
        complete(old, session=(session := create(old)), prompt="Ours", max_tokens=0)
        assert checked(new.get(f"/v1/sessions/{session}/text"))["text"] == "Ours"


def test_a_disconnect_is_noticed_behind_a_key(keyed):
    body = {"prompt": "a", "max_tokens": 250_000, "ignore_eos": True}
    with holder_of("key-ann", keyed) as ann:
        with pytest.raises(httpx.ReadTimeout):
            ann.post("/v1/completions", json=body, timeout=0.2)
        eventually(lambda: ann.get("/health").json()["running"] == 0, patience=5)


def test_cors_is_for_the_named_sites_only(keyed, client):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for url, origin, granted in (
        (keyed.url, PAGE, PAGE),
        (keyed.url, "https://other.example", None),
        (client.base_url, PAGE, None),
    ):
        response = httpx.options(f"{url}/v1/completions", headers=asking | {"Origin": origin})
        assert response.headers.get("access-control-allow-origin") == granted


def test_each_request_has_a_log_line_with_its_id_and_none_of_its_text(keyed):
    with holder_of("key-ann", keyed) as ann:
        responses = [
            ann.post(
                "/v1/completions", json={"prompt": "secret", "max_tokens": 2, "ignore_eos": True}
            ),
            ann.post("/v1/chat/completions", json={"messages": "secret"}),
            ann.get("/v1/sessions/secret%0Areq_forged?after=secret"),
            ann.get(
                "/secret", headers={"Authorization": "Bearer secret", "X-Request-Id": "secret"}
            ),
        ]
    ids = [response.headers["x-request-id"] for response in responses]
    eventually(lambda: ids[-1] in keyed.log)
    lines = [re.findall(rf"^{i} (.*) \d+ms(.*)", keyed.log, re.MULTILINE) for i in ids]
    assert lines == [
        [("POST /v1/completions 200", " model=base prompt=6 cached=0 generated=2")],
        [("POST /v1/chat/completions 400", "")],
        [("GET /v1/sessions/{session_id} 400", "")],
        [("GET - 401", "")],
    ]
    assert not re.search("secret|key-ann|forged", keyed.log)


def test_metrics_count_what_happened(keyed):
    def read():
        families = text_string_to_metric_families(ann.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    with holder_of("key-ann", keyed) as ann:
        before = read()
        for _ in range(2):
            complete(ann, prompt="Count", max_tokens=4, ignore_eos=True, cache_salt="metrics")
        after = read()
    expected = {
        ("lwt_requests_total", "/v1/completions", "200"): 2,
        ("lwt_prompt_tokens_total", "base"): 10,
        ("lwt_cached_tokens_total", "base"): 4,
        ("lwt_generated_tokens_total", "base"): 8,
        ("lwt_cache_lookups_total", "hit"): 1,
        ("lwt_time_to_first_token_seconds_count",): 2,
        ("lwt_time_between_tokens_seconds_count",): 6,
        ("lwt_batch_size_count",): 9,
        ("lwt_waiting_sequences",): 0,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert after["lwt_snapshot_bytes", "memory"] > 0


def test_an_open_address_needs_a_key_or_consent():
    assert "--allow-unauthenticated" in failed_start("--host", "0.0.0.0", "--port", "0")
    assert "not empty" in failed_start("--api-key", "", "--port", "0")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example:8000"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "192.0.2.1"}, 200),
        ({"Host": "LWT.example:80"}, 200),
    ],
)
def test_other_sites_pages_are_refused(client, headers, status):
    assert client.get("/v1/sessions", headers=headers).status_code == status
