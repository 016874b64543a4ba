"""Budgets, deadlines and turns, on a small app behind the server's own connections and routes."""

import asyncio
import contextlib
import gc
import select
import socket
import threading
import time
import tracemalloc
import weakref
from collections import Counter
from unittest.mock import AsyncMock, Mock

import httpx
import pytest
import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from hypothesis import given
from hypothesis import strategies as st

from lwt_server import limits
from lwt_server.api import in_flight
from lwt_server.api.error_handlers import install_handlers
from lwt_server.api.routing import JsonRoute
from lwt_server.api.transport import Later, unless_gone
from lwt_server.errors import ApiError
from lwt_server.offload import current_owner, offload, offload_holding_gil
from lwt_server.options import Options
from lwt_server.schema.completions import CompletionBody
from lwt_server.serve import Server
from tests.api.test_connections import answer, connect, head
from tests.helpers.sessions import refusal
from tests.helpers.support import eventually

MIB = 1 << 20


def small_app():
    api, routes = FastAPI(), APIRouter(route_class=JsonRoute)
    install_handlers(api)

    @routes.post("/run")
    async def run(body: CompletionBody):
        async def memory_while_running():
            await asyncio.sleep(0.05)
            return Response(str(tracemalloc.get_traced_memory()[0]))

        return Later(memory_while_running)

    @routes.get("/zeros")
    async def zeros(size: int):
        return Response(bytes(size))

    api.include_router(routes)

    async def owned(scope, receive, send):
        scope["state"]["owner"] = Request(scope).headers.get("owner", "")
        await api(scope, receive, send)

    return owned


@pytest.fixture(scope="module")
def running():
    config = Server(AsyncMock(app=small_app()), Options()).config
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        eventually(lambda: server.started)
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield server
        server.should_exit = True
        thread.join()


@pytest.fixture
def http(running, monkeypatch):
    monkeypatch.setattr(in_flight._budget, "_max_bytes", 20 * MIB)
    with httpx.Client(base_url=running.url, timeout=60) as client:
        yield client
    eventually(lambda: not in_flight._budget.held and not running.server_state.connections)


def held():
    return sum(list(in_flight._budget.held.values()))


@contextlib.contextmanager
def stalled(http, method, path, **headers):
    """A request that takes room, and then neither writes nor reads."""
    before = held()
    with connect(http) as connection:
        connection.sendall(head(method, path, {k.replace("_", "-"): v for k, v in headers.items()}))
        eventually(lambda: held() > before)
        yield connection


def test_whoever_holds_the_most_gives_way(http):
    with (
        stalled(http, "POST", "/run", owner="A", content_length=10 * MIB) as oldest,
        stalled(http, "POST", "/run", owner="A", content_length=10 * MIB),
    ):
        full = http.get(f"/zeros?size={MIB}", headers={"owner": "A"})
        assert refusal(full) == (429, "rate_limit_exceeded")
        assert http.get("/zeros?size=9", headers={"owner": "A"}).content == bytes(9)
        assert http.get(f"/zeros?size={9 * MIB}", headers={"owner": "B"}).content == bytes(9 * MIB)
        assert answer(oldest)[0] == 429
        eventually(lambda: held() == 10 * MIB)


def test_one_reply_may_exceed_the_budget_until_another_owner_needs_room(http):
    assert len(http.get(f"/zeros?size={30 * MIB}").content) == 30 * MIB
    eventually(lambda: not held())
    with stalled(http, "GET", f"/zeros?size={30 * MIB}", owner="A"):
        assert len(http.get(f"/zeros?size={MIB}", headers={"owner": "B"}).content) == MIB
        eventually(lambda: not held())


@given(st.lists(st.tuples(st.sampled_from("ABC"), st.integers(1, 130), st.booleans())))
def test_the_budget_holds_and_an_equal_share_is_sure(requests):
    budget = in_flight.Budget(120)

    def by_owner():
        return sum((Counter({t.owner: size}) for t, size in budget.held.items()), Counter())

    for owner, size, before_own in requests:
        transfer, before = Mock(owner=owner), by_owner()
        transfer.give_way = lambda transfer=transfer: budget.held.pop(transfer)
        is_taken, after = budget.take(transfer, size, before_own), by_owner()
        assert is_taken or after == before
        if before[owner] + size <= 40 or before.total() + size <= 120 or not before:
            assert is_taken
        assert all(
            after[other] >= had for other, had in before.items() if had <= 40 and other != owner
        )
        assert after.total() <= 120 or len(budget.held) == 1


def test_a_body_that_stalls_or_drips_is_refused(http, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
    for drip in b"", b" ":
        with connect(http) as connection:
            connection.sendall(head("POST", "/run", {"Content-Length": MIB}))
            while not select.select([connection], [], [], 0.02)[0]:
                connection.sendall(drip)
            assert answer(connection)[0] == 408


def test_a_reader_that_stalls_loses_its_connection(http, running, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.3)
    with stalled(http, "GET", f"/zeros?size={19 * MIB}"):
        eventually(lambda: not held() and not running.server_state.connections)


@pytest.mark.parametrize(
    "start",
    [b"", b"GET / HTTP/1.1\r\nA: ", head("POST", "/none", {"Content-Length": MIB})],
    ids=["silent", "slow head", "refused body"],
)
def test_a_connection_is_kept_for_75_seconds_without_a_request(http, running, monkeypatch, start):
    assert running.config.timeout_keep_alive == 75
    monkeypatch.setattr(running.config, "timeout_keep_alive", 0.2)
    with connect(http) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(start)
        eventually(lambda: running.server_state.connections)
        eventually(
            lambda: (start and not connection.send(b"a")) or not running.server_state.connections,
            patience=20,
        )


def test_nothing_of_a_body_is_held_while_its_request_runs(http):
    junk = b'"junk": [' + b"{}," * 50_000 + b'0], "user": "' + b"a" * MIB + b'"'
    body = b'{"prompt": "' + b" " * MIB + b'", ' + junk + b"}"
    refused = body[:-1] + b', "n": 0}'
    http.post("/run", content=body)
    gc.disable()
    tracemalloc.start()
    try:
        assert http.post("/run", content=refused).status_code == 400
        assert int(http.post("/run", content=body).text) < MIB // 2
    finally:
        tracemalloc.stop()
        gc.enable()


def test_work_that_a_client_left_is_freed_without_the_collector():
    replies = weakref.WeakSet()

    async def relay():
        replies.add(_reply := threading.Event())
        async with asyncio.timeout(60) as _deadline:
            await asyncio.Future()

    async def leave():
        with pytest.raises(ApiError, match="closed"):
            await unless_gone(AsyncMock(), relay())
        assert replies
        await asyncio.sleep(0.01)
        assert not replies

    gc.disable()
    try:
        asyncio.run(leave())
    finally:
        gc.enable()


@pytest.mark.parametrize(("items", "may_wait"), [(10**4, False), (10**6, False), (1, True)])
def test_owners_take_turns_at_bulk_work(items, may_wait):
    order = []

    async def work(owner):
        current_owner.set(owner)
        await offload(lambda: order.append(owner), items, may_wait)

    async def all_at_once():
        await asyncio.gather(*map(work, "AAAAABB"))

    asyncio.run(all_at_once())
    assert "".join(order) == "ABABAAA"


def test_the_loop_gets_as_long_as_a_large_body_took_to_parse():
    def parse():
        started, until = time.monotonic(), time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        return started, time.monotonic()

    async def two():
        return await asyncio.gather(*(offload_holding_gil(parse, MIB) for _ in range(2)))

    (_, first_ended), (second_started, _) = asyncio.run(two())
    assert second_started - first_ended >= 0.02
