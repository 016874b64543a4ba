"""Stored pages of keys and values, with no engine. A page's bytes are a hash of its tokens."""

import asyncio
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sqlalchemy import func, select

from lwt_engine.shared import chain
from lwt_engine.shared.settings import PAGE_SIZE
from lwt_server.generation.job import LostPagesError
from lwt_server.sessions import pages as paging
from lwt_server.store import log, owners, pages, snapshots, tables
from lwt_server.store.database import Database
from lwt_server.store.records import NewTurn, ResumeInfo, Snapshot, SnapshotRef, new_key
from tests.store.test_store import empty

PAGE_BYTES = chain.NAME_BYTES


class Shelf:
    """Sessions in a store, saved as the server saves them."""

    def __init__(self, database):
        self.database, self.logs, self.fetched = database, {}, 0

    async def turn(self, before=None, tokens=(), **fields):
        if before is None:
            await self.database.write(log.create, before := empty(new_key(), **fields))
        packed = chain.pack(tokens)
        after = before.after_turn(packed, ResumeInfo([]))
        await self.database.write(log.append, before, after, NewTurn(packed))
        self.logs[after.head] = self.logs.get(before.head, b"") + packed
        return after

    def contents(self, session, length):
        return paging.page_names(b"", "", self.logs[session.head][: length * chain.TOKEN_BYTES])

    async def save(self, session, budget=1 << 20, meanwhile=None):
        async def fetch(first, count):
            if meanwhile and first:
                await meanwhile()
            self.fetched += count
            return b"".join(self.contents(session, session.length)[first : first + count])

        snapshot = Snapshot(SnapshotRef(session.length, b"name"), "w", b"")
        source = paging.PageSource(PAGE_BYTES, fetch)
        await paging.save_with_pages(self.database, session, snapshot, source, budget)

    async def loaded_length(self, session):
        if (snapshot := await self.database.read(snapshots.latest, session, "w")) is None:
            return 0
        read = [batch async for batch in paging.read_pages(self.database, snapshot, PAGE_BYTES)]
        assert b"".join(read) == b"".join(self.contents(session, snapshot.ref.length))
        return snapshot.ref.length

    async def delete(self, session):
        await self.database.write_alone(log.delete, session)
        await paging.collect(self.database)

    def execute(self, statement):
        with self.database.dialect.transaction("alone") as connection:
            result = connection.execute(statement)
            return result.scalars().all() if result.returns_rows else None

    def count(self, table=tables.pages):
        return self.execute(select(func.count()).select_from(table))[0]


@pytest.fixture(scope="module")
def on_a_shelf(tmp_path_factory, new_store_url):
    """Runs an async function on an empty one, with two pages to a batch."""

    def run(scenario):
        shelf = Shelf(database)
        for table in tables.sessions, tables.turns, tables.page_ends, tables.pages:
            shelf.execute(table.delete())
        asyncio.run(scenario(shelf))

    with (
        closing(Database(tmp_path_factory.mktemp("pages"), new_store_url())) as database,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(paging, "BATCH_BYTES", 2 * PAGE_BYTES)
        yield run


def text(pages_of_it, token=1):
    return [token] * int(pages_of_it * PAGE_SIZE)


steps = st.tuples(
    st.sampled_from(["turn", "turn", "new", "fork", "delete"]),
    st.integers(0, 9),
    st.sampled_from([text(0.5), text(1), text(1, token=2), text(2.25)]),
)


@given(st.lists(steps, max_size=12), st.sampled_from([6, 1000]))
@settings(max_examples=15)
def test_the_store_holds_just_the_pages_that_its_snapshots_list(on_a_shelf, steps, max_pages):
    async def scenario(shelf):
        live = []
        for action, choice, tokens in steps:
            session = live.pop(choice % len(live)) if live and action != "new" else None
            if session and action == "delete":
                await shelf.delete(session)
                continue
            if session and action == "fork":
                live.append(replace(session, key=new_key(), id=new_key()))
                await shelf.database.write(log.create, live[-1])
            live.append(session := await shelf.turn(session, tokens))
            await shelf.save(session, max_pages * PAGE_BYTES)
            if paging.pages_for(session.length) <= max_pages:
                assert await shelf.loaded_length(session) == session.length
            assert shelf.count() <= max_pages
        for session in live:
            await shelf.loaded_length(session)
        turns = shelf.execute(select(tables.snapshots.c.turn))
        listed = {
            key for turn in turns for key in await shelf.database.read(pages.of_snapshot, turn)
        }
        assert listed == set(shelf.execute(select(tables.pages.c.key)))
        for session in live:
            await shelf.delete(session)
        assert (
            shelf.count() == shelf.count(tables.page_contents) == shelf.count(tables.page_ends) == 0
        )

    on_a_shelf(scenario)


def test_a_turn_stores_only_its_new_pages_and_one_past_the_budget_none(on_a_shelf):
    async def scenario(shelf):
        await shelf.save(first := await shelf.turn(None, text(4.5)))
        await shelf.save(second := await shelf.turn(first, text(1)))
        assert (shelf.fetched, shelf.count()) == (5 + 2, 6)
        await shelf.save(await shelf.turn(None, text(9, token=2)), budget=8 * PAGE_BYTES)
        assert (shelf.fetched, await shelf.loaded_length(second)) == (7, second.length)

    on_a_shelf(scenario)


def test_no_page_is_shared_with_another_owner_or_chain(on_a_shelf):
    async def scenario(shelf):
        await shelf.save(given_away := await shelf.turn(None, text(2), owner="a"))
        await shelf.save(await shelf.turn(None, text(2), owner="a", seed=b"import"))
        list(owners.hand_over(shelf.database.dialect, "a", "b"))
        await shelf.save(await shelf.turn(None, text(2), owner="a"))
        assert await shelf.database.read(pages.sizes) == {"a": 2 * PAGE_BYTES, "b": 4 * PAGE_BYTES}
        assert (await shelf.database.read(owners.sizes))["b"].snapshot_bytes == 4 * PAGE_BYTES
        assert await shelf.loaded_length(given_away) == given_away.length
        owners.delete(shelf.database.dialect, "b")
        assert await shelf.database.read(pages.sizes) == {"a": 2 * PAGE_BYTES}

    on_a_shelf(scenario)


def test_whoever_holds_the_most_pages_gives_way(on_a_shelf):
    async def scenario(shelf):
        await shelf.save(quiet := await shelf.turn(None, text(3), owner="quiet"))
        for token in range(2, 6):
            busy = await shelf.turn(None, text(3, token), owner="busy")
            await shelf.save(busy, budget=8 * PAGE_BYTES)
            assert await shelf.loaded_length(busy) == await shelf.loaded_length(quiet) > 0

    on_a_shelf(scenario)


@pytest.mark.parametrize("damage", [{"content": b"other"}, None])
def test_a_damaged_page_drops_its_snapshot_and_is_stored_anew(on_a_shelf, damage):
    async def scenario(shelf):
        await shelf.save(session := await shelf.turn(None, text(4)))
        await shelf.save(twin := await shelf.turn(None, text(5)))
        (third,) = shelf.execute(select(tables.pages.c.key).filter_by(number=2))
        contents = tables.page_contents
        change = contents.update().values(damage) if damage else contents.delete()
        shelf.execute(change.filter_by(page=third))
        with pytest.raises(LostPagesError):
            await shelf.loaded_length(session)
        assert await shelf.loaded_length(session) == 0
        for repaired in session, twin:
            await shelf.save(repaired)
            assert await shelf.loaded_length(repaired) == repaired.length
        assert shelf.count() == 5

    on_a_shelf(scenario)


def test_a_save_in_progress_is_collected_only_once_it_has_crashed_or_lost_its_turn(on_a_shelf):
    async def scenario(shelf):
        async def collect():
            await paging.collect(shelf.database)
            counts.append(shelf.count())

        async def crash():
            shelf.execute(tables.page_ends.update().values(held_until=0))
            await collect()

        async def delete():
            await shelf.delete(session)
            counts.append(shelf.count())

        for meanwhile, during, after in (collect, 2, 4), (crash, 0, 0), (delete, 0, 0):
            session, counts = await shelf.turn(None, text(4)), []
            await shelf.save(session, meanwhile=meanwhile)
            assert (counts, shelf.count()) == ([during], after)
            await shelf.delete(session)

    on_a_shelf(scenario)
