"""What clients do with a connection to the shared server."""

import http.client
import json
import socket
from contextlib import ExitStack

import pytest

from lwt_server.limits import MAX_BODY_BYTES, MAX_BYTES_IN_FLIGHT
from tests.helpers.sessions import checked, create, export, refusal
from tests.helpers.support import complete, eventually

H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
WEBSOCKET = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)


def head(method, path, headers):
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {path} HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n".encode()


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.mark.parametrize("offer", [H2C, WEBSOCKET], ids=["h2c", "websocket"])
@pytest.mark.parametrize("form", ["together", "apart", "chunked"])
def test_an_offer_to_upgrade_is_served_as_http_1_1(client, offer, form):
    with connect(client) as connection:
        for text in "a", "b" * 200_000:
            body = json.dumps({"prompt": text}).encode()
            framing = {"Content-Length": len(body)}
            if form == "chunked":
                framing = {"Transfer-Encoding": "chunked"}
                body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
            request = head("POST", "/tokenize", offer | framing)
            if form == "apart":
                connection.sendall(request)
                checked(client.get("/v1/models"))
                request = b""
            connection.sendall(request + body)
            status, reply = answer(connection)
            assert (status, json.loads(reply)["count"]) == (200, len(text))
        connection.sendall(head("GET", "/v1/models", offer))
        assert answer(connection)[0] == 200


@pytest.mark.parametrize(
    "start",
    [b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"GET / HTTP/1.1\r\nA: " + b"a" * 65_536],
    ids=["tunnel", "endless header"],
)
def test_a_head_that_cannot_be_served_is_refused(client, start):
    with connect(client) as connection:
        connection.sendall(start)
        assert answer(connection)[0] == 400


def test_unfinished_uploads_fill_the_budget_and_no_more(client):
    session = create(client)
    complete(client, session=session, prompt=[5] * 9, max_tokens=1)
    large = {"prompt": "a", "max_tokens": 1, "padding": "a" * 100_000}
    upload = head(
        "POST", "/v1/completions", {"Content-Length": MAX_BODY_BYTES, "Expect": "100-continue"}
    )
    with ExitStack() as uploads:
        for _ in range(MAX_BYTES_IN_FLIGHT // MAX_BODY_BYTES):
            (connection := uploads.enter_context(connect(client))).sendall(upload)
            assert connection.recv(99).startswith(b"HTTP/1.1 100")
        assert refusal(client.post("/v1/completions", json=large)) == (429, "rate_limit_exceeded")
        assert client.get(f"/v1/sessions/{session}/export").headers["retry-after"]
        assert export(client, session, state=False)
        # What has been generated is not lost: an upload gives way.
        scored = complete(client, prompt=[5] * 999, echo=True, logprobs=9, max_tokens=0)
        assert len(scored["choices"][0]["logprobs"]["tokens"]) == 999
    eventually(lambda: client.post("/v1/completions", json=large).status_code == 200)
    assert len(export(client, session)) > 65_536
