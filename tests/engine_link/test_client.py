"""The server's side of the engine: the queue's room, and an engine that hangs."""

import asyncio

import psutil
import pytest

from lwt_engine.messages import Request
from lwt_engine.shared import wire
from lwt_server import limits
from lwt_server.catalog.catalog import Catalog
from lwt_server.engine_link import client
from lwt_server.engine_link.queue_room import Place, QueueRoom
from lwt_server.errors import ApiError
from lwt_server.options import Options


@pytest.mark.parametrize("tokens", [0, limits.MAX_QUEUED_TOKENS // 12])
def test_an_owner_may_fill_the_queue_and_each_other_still_gets_an_equal_share(tokens):
    room = QueueRoom()

    def fill(owner):
        with pytest.raises(ApiError, match="queue is full"):  # noqa: PT012
            while True:
                room.check([place := Place(owner, tokens)])
                room.enter(place)
        return room.sequences_of(owner)

    whole = 12 if tokens else limits.MAX_QUEUED_SEQUENCES
    assert [fill(owner) for owner in "abca"] == [whole, whole // 2, whole // 3, whole]
    for owner in "abc":
        while room.sequences_of(owner):
            room.leave(Place(owner, tokens))
    assert fill("b") == whole


@pytest.mark.slow
def test_an_idle_engine_is_left_alone_and_a_stopped_one_is_replaced(
    base_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(client, "MAX_SILENT_BEATS", 4)
    models = Catalog([str(base_folder)], tmp_path).models.values()
    engine = client.EngineClient.of(models, Options(device="cpu", slots=1))

    async def answer():
        engine.submit(0, [Request(next(client.request_ids), [5], 1)], inbox := client.Inbox())
        return await inbox.get()

    async def scenario():
        others = set(psutil.Process().children())
        supervisor = await engine.started()
        (process,) = set(psutil.Process().children()) - others
        await asyncio.sleep(6 * wire.HEARTBEAT_SECONDS)
        process.suspend()
        assert "engine died" in (await answer()).error
        while engine.status != "ok":  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        assert ((await answer()).finish, process.is_running()) == ("length", False)
        supervisor.cancel()
        await asyncio.wait([supervisor])

    asyncio.run(scenario())
