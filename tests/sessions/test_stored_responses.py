"""What stored responses take of the store, and how they outlast their snapshots and the server."""

import json

import pytest
from sqlalchemy import func, select

from lwt_server.store import shares, tables
from lwt_server.store.database import Database
from tests.helpers.families import TEMPLATES, write_mamba
from tests.helpers.sessions import checked, refusal, serving, snapshot_bytes, store_flags
from tests.helpers.support import eventually

BUDGET = 150_000
MODELS = "instruct", "chatml", "mistral"


@pytest.fixture(scope="module")
def budgeted(instruct_folder, tmp_path_factory, new_store_url):
    """A client of a server with two keys. It stores no snapshot, and has memory for a few."""
    root, store_url = tmp_path_factory.mktemp("budgeted"), new_store_url()
    folders = instruct_folder, *(write_mamba(root / name, *TEMPLATES[name]) for name in MODELS[1:])
    flags = [f"--response-disk={BUDGET}B", "--cache-memory=3MB", "--cache-disk=0", "--slots=2"]
    flags += ["--api-key=key-a", "--api-key=key-b", *store_flags(store_url)]
    with serving(root / "data", *folders, *flags) as client:
        client.database = Database(root / "data", store_url)
        yield client
        client.database.close()


@pytest.fixture
def emptied(budgeted):
    with budgeted.database.dialect.transaction("alone") as connection:
        for table in tables.sessions, tables.turns, tables.response_shares:
            connection.execute(table.delete())
    budgeted.headers["Authorization"] = "Bearer key-a"
    return budgeted


def stored_bytes(client):
    """Of all the binary columns that a response fills."""
    columns = tables.turns.c.tokens, tables.turns.c.messages, tables.replies.c.reply
    with client.database.dialect.transaction("read") as connection:
        sums = [connection.scalar(select(func.sum(func.length(c)))) or 0 for c in columns]
        assert sum(sums) <= sum(shares.of_responses(connection).values())
    return sum(sums)


def post(client, previous=None, text="a", **fields):
    body = {"input": text, "max_output_tokens": 2, "logit_bias": {40: 100}} | fields
    return client.post("/v1/responses", json=body | {"previous_response_id": previous})


def respond(*arguments, **fields):
    return checked(post(*arguments, **fields))


def is_stored(client, response, key="key-a"):
    headers = {"Authorization": f"Bearer {key}"}
    return client.get(f"/v1/responses/{response['id']}", headers=headers).status_code == 200


def test_an_owners_oldest_responses_give_way_and_not_anothers(emptied):
    emptied.headers["Authorization"] = "Bearer key-b"
    theirs = respond(emptied)
    emptied.headers["Authorization"] = "Bearer key-a"
    made = [respond(emptied, instructions=" " * 5000)]
    for number in range(1, 31):
        previous = None if number == 15 else made[-1]["id"]
        made.append(respond(emptied, previous, instructions=" " * (5000 if previous else 1)))
    eventually(lambda: not is_stored(emptied, made[0]))
    assert refusal(post(emptied, made[0]["id"])) == (400, "previous_response_not_found")
    again = respond(emptied, made[-5]["id"])
    assert again["usage"]["input_tokens"] == made[-4]["usage"]["input_tokens"]
    assert is_stored(emptied, theirs, "key-b")
    assert snapshot_bytes(emptied)["memory"] <= 3e6
    eventually(lambda: "exceeded --response-disk" in emptied.server.log)


def test_a_chain_that_would_outgrow_the_budget_is_refused_and_loses_nothing(emptied):
    made = [respond(emptied, text="x" * 5000, model="chatml")]
    while (response := post(emptied, made[-1]["id"], "x" * 5000)).is_success:
        made.append(response.json())
        assert stored_bytes(emptied) <= BUDGET
    assert refusal(response) == (400, "chain_too_large")
    assert "--response-disk" in response.text
    assert "store: false" in response.text
    # Before the stream begins, and so before generating.
    assert post(emptied, made[-1]["id"], "x" * 9000, stream=True).status_code == 400
    respond(emptied, made[-1]["id"], store=False)
    assert all(is_stored(emptied, response) for response in made)


def test_a_reply_that_turns_out_too_large_is_refused(emptied):
    response = post(emptied, max_output_tokens=800, top_logprobs=20)
    assert refusal(response) == (400, "chain_too_large")
    assert stored_bytes(emptied) == 0


@pytest.mark.parametrize("model", MODELS)
def test_history_is_stored_once(emptied, model):
    previous = respond(emptied, text="x" * 2000, model=model)["id"]
    for instructions in "A", "B", "B", None:
        before = stored_bytes(emptied)
        previous = respond(emptied, previous, instructions=instructions)["id"]
        assert stored_bytes(emptied) - before < 1000


def scores(response):
    (entry, _) = response["output"][0]["content"][0]["logprobs"]
    return [top["logprob"] for top in entry["top_logprobs"]], response["usage"]["input_tokens"]


@pytest.mark.parametrize("model", MODELS)
def test_a_chain_that_has_lost_its_snapshots_equals_its_history_sent_whole(emptied, model):
    previous, history = None, []
    for number, instructions in enumerate(["A", "A", "B", "B", "B", None, None]):
        history.append({"role": "user", "content": f"Turn {number}"})
        fields = {"model": model, "instructions": instructions, "top_logprobs": 2}
        made = respond(emptied, previous, history[-1:], **fields)
        whole = respond(emptied, None, history, store=False, cache_prompt=False, **fields)
        assert scores(made) == scores(whole)
        history += made["output"]
        previous = made["id"]
        if number in (3, 5):
            with emptied.database.dialect.transaction("write") as connection:
                connection.execute(tables.sessions.update().values(resume=b""))


@pytest.mark.slow
def test_a_chain_survives_a_restart_and_what_is_not_stored_leaves_no_trace(
    instruct_folder, tmp_path
):
    endless = {"input": "Cut off", "max_output_tokens": 250_000, "ignore_eos": True, "stream": True}
    with serving(tmp_path, instruct_folder, "--drain-seconds", "0") as client:
        first = respond(client, text="Kept")
        rendered_anew = respond(client, first["id"], instructions="New")
        respond(client, first["id"], "Private", store=False)
        with client.stream("POST", "/v1/responses", json=endless) as response:
            client.process.terminate()
            *_, failed, error, _ = response.read().decode().split("\n\n")
        client.process.wait()
    assert failed.startswith("event: response.failed\n")
    payload = json.loads(error.removeprefix("event: error\ndata: "))
    assert payload["message"] == payload["error"]["message"] == "The server is shutting down."
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert [text in stored for text in (b"Kept", b"Private", b"Cut off")] == [True, False, False]
    with serving(tmp_path, instruct_folder) as client:
        for before in first, rendered_anew:
            usage = respond(client, before["id"], instructions=before["instructions"])["usage"]
            assert (
                usage["input_tokens_details"]["cached_tokens"]
                >= before["usage"]["input_tokens"] - 1
            )
