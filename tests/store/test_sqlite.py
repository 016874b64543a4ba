"""What only a store in a file has to care about: its disk, its lock, and this process's memory."""

import asyncio
import gc
import shutil
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest
from filelock import FileLock

from lwt_server.errors import ApiError, StartError
from lwt_server.sessions.sessions import Sessions
from lwt_server.store import log, snapshots, sqlite, transactions
from lwt_server.store.database import Database
from lwt_server.store.records import NewTurn, ResumeInfo, Snapshot, SnapshotRef, new_key
from tests.store.test_store import empty

MIB = 1 << 20


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path)) as opened:
        yield opened


async def add_session(database, size):
    before, tokens = empty(new_key()), bytes(size)
    after = before.after_turn(tokens, ResumeInfo([]))
    await database.write(transactions.commit_turn, before, after, NewTurn(tokens), {}, True)
    return after


def test_writes_stop_at_the_reserve_and_deleting_goes_on(database, tmp_path, monkeypatch):
    def small_disk(_):
        used = sum(path.stat().st_size for path in tmp_path.iterdir())
        assert used <= 24 * MIB
        return SimpleNamespace(total=24 * MIB, free=24 * MIB - used)

    async def fill_and_empty():
        sessions, made = Sessions(database, None, None, 0), []
        for size in 4 * MIB, MIB // 8:
            with pytest.raises(ApiError, match="disk is full, and nothing was changed"):  # noqa: PT012
                while True:
                    made.append(await add_session(database, size))
        assert (await sessions.store_status()).state == "full"
        assert await database.read(log.page, "", None, False, 999) == made
        with closing(Database(tmp_path)) as restarted:
            await restarted.write_alone(log.delete, made[0])
            small_disk(tmp_path)
            await restarted.scrub()
        assert (await sessions.store_status()).state == "ok"
        await add_session(database, MIB)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    asyncio.run(fill_and_empty())


def test_writers_and_checkpoints_wait_for_the_lock_and_readers_do_not(
    database, tmp_path, monkeypatch
):
    async def run():
        with FileLock(tmp_path / sqlite.LOCK_NAME):
            assert not await database.scrub()
            with monkeypatch.context() as patch:
                patch.setattr(sqlite, "_LOCK_SECONDS", 0.01)
                with pytest.raises(ApiError, match="nothing was changed"):
                    await add_session(database, 4)
            writing = asyncio.create_task(add_session(database, 4))
            await asyncio.wait([writing], timeout=0.1)
            assert await database.read(log.page, "", None, False, 9) == []
        assert await writing
        assert await database.scrub()

    asyncio.run(run())


def test_no_transaction_leaves_its_data_to_the_cycle_collector(database):
    async def traffic():
        session = await add_session(database, MIB)
        snapshot = Snapshot(SnapshotRef(1, b"name"), "weights", bytes(MIB))
        await database.write(snapshots.put, "", session.head, snapshot, 9 * MIB)
        await database.read(transactions.starting_point, session, "weights", 1)
        await database.read(transactions.find_with_tokens, "", session.id)
        await database.write_alone(log.delete, session)
        with pytest.raises(ApiError):
            await database.write(log.append, session, session, NewTurn(bytes(MIB)))

    asyncio.run(traffic())
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4):
            asyncio.run(traffic())
        # Or a thread may still hold its last call.
        database.close()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < MIB


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    (tmp_path / sqlite.FILE_NAME).write_bytes(content := b"Not a database. " * 100)
    with pytest.raises(StartError, match="not a database"):
        Database(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
