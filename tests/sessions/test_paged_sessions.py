"""Sessions of models with attention, whose snapshots have pages, after a `kill -9`."""

import random

import numpy as np
import pytest
import safetensors.numpy
from sqlalchemy import func, select

from lwt_engine.shared.settings import PAGE_SIZE
from lwt_server.sessions import export_format
from lwt_server.store import tables
from lwt_server.store.database import Database
from tests.helpers.families import TINY_CONFIGS, write_tiny
from tests.helpers.sessions import (
    VERSION_1,
    cached,
    checked,
    create,
    delete,
    export,
    fork,
    log_of,
    refusal,
    serving,
    snapshot_bytes,
    store_flags,
)
from tests.helpers.support import complete, eventually
from tests.sessions.test_sessions import edited
from tests.sessions.traffic import SCORING

PAGED = "llama", "qwen3_5"
TEXT = random.Random(0).choices(range(1, 250), k=3 * PAGE_SIZE + 9)


def assert_goes_on(client, model, session, log):
    """Returns how many tokens were not read again."""
    reply = complete(client, session=session, prompt=log[-3:], **SCORING)
    cold = complete(client, model=model, prompt=log + log[-3:], cache_prompt=False, **SCORING)
    ours, theirs = (r["choices"][0]["logprobs"]["token_logprobs"][-3:] for r in (reply, cold))
    assert ours == pytest.approx(theirs, abs=1e-4)
    return cached(reply)


@pytest.fixture(scope="module")
def revived(tmp_path_factory, new_store_url):
    """Each model has sessions NAME-0 to NAME-3 of `TEXT`, with salts of their own."""
    root, url = tmp_path_factory.mktemp("paged"), new_store_url()
    arguments = *(write_tiny(root / name, name) for name in PAGED), "microgpt", "--slots=2"
    with serving(root / "data", *arguments, *store_flags(url)) as client:
        for name in PAGED:
            for number in range(4):
                session = create(client, id=f"{name}-{number}", model=name, cache_salt=str(number))
                for part in TEXT[:100], TEXT[100:]:
                    complete(client, session=session, prompt=part, max_tokens=0)
        sizes = (export_format.snapshot_bytes(TINY_CONFIGS[name], len(TEXT)) for name in PAGED)
        total = 4 * sum(sizes)
        eventually(lambda: snapshot_bytes(client)["disk"] == total)
        database = Database(root / "data", url)
        eventually(lambda: count(database, tables.snapshots) == 8)
        client.process.kill()
    with serving(root / "data", *arguments, *store_flags(url)) as client:
        client.database = database
        yield client
    database.close()


def count(database, table):
    with database.dialect.transaction("read") as connection:
        return connection.scalar(select(func.count()).select_from(table))


def imported(client, data):
    return checked(client.post("/v1/sessions/import", content=data))["id"]


@pytest.mark.parametrize("model", PAGED)
def test_a_session_and_its_fork_go_on_from_their_stored_pages(revived, model):
    for session in fork(revived, f"{model}-0"), f"{model}-0":
        assert assert_goes_on(revived, model, session, TEXT) == len(TEXT) - 1


@pytest.mark.parametrize("model", PAGED)
def test_pages_are_exported_from_the_store_and_from_the_engine(revived, model):
    moved = imported(revived, export(revived, f"{model}-1"))
    assert assert_goes_on(revived, model, moved, TEXT) == len(TEXT) - 1
    log = TEXT + TEXT[-3:]
    again = imported(revived, export(revived, moved))
    assert assert_goes_on(revived, model, again, log) == len(log) - 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pages: pages[:-1], "shape"),
        (lambda pages: pages.astype(np.float32), "float16"),
        (lambda pages: pages + np.inf, "infinity"),
    ],
)
def test_bad_pages_are_refused(revived, change, cause):
    data = edited(export(revived, "llama-1"), {"pages": change})
    response = revived.post("/v1/sessions/import", content=data)
    assert refusal(response) == (400, "invalid_export")
    assert cause in response.text


def test_a_first_release_export_of_microgpt_goes_on_from_its_tokens(revived):
    data = (VERSION_1 / "microgpt" / "export.safetensors").read_bytes()
    log, session = safetensors.numpy.load(data)["tokens"].tolist(), imported(revived, data)
    assert log_of(revived, session) == log
    assert assert_goes_on(revived, "microgpt", session, log) == 0


def test_models_tell_their_context_length(revived):
    listed = {model["id"]: model for model in checked(revived.get("/v1/models"))["data"]}
    tokens = checked(revived.post("/tokenize", json={"model": "llama", "prompt": "a"}))
    window, llama = TINY_CONFIGS["llama"].max_context, listed["llama"]
    assert llama["max_model_len"] == llama["context_length"] == tokens["max_model_len"] == window


@pytest.mark.parametrize("model", PAGED)
def test_a_damaged_page_costs_only_time(revived, model):
    third = select(tables.pages.c.key).filter_by(number=2)
    damage = tables.page_contents.update().where(tables.page_contents.c.page.in_(third))
    with revived.database.dialect.transaction("write") as connection:
        connection.execute(damage.values(checksum=0))
    assert safetensors.numpy.load(export(revived, f"{model}-2")).keys() == {"tokens"}
    assert assert_goes_on(revived, model, f"{model}-3", TEXT) == 0


def test_deleting_the_sessions_leaves_no_page(revived):
    assert count(revived.database, tables.pages)
    for session in checked(revived.get("/v1/sessions?limit=99"))["data"]:
        delete(revived, session["id"])
    assert count(revived.database, tables.page_contents) == snapshot_bytes(revived)["disk"] == 0
