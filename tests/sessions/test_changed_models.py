"""Sessions and responses whose models have been renamed, changed or taken away."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers.sessions import (
    assert_continues,
    cached,
    checked,
    create,
    export,
    fork,
    log_of,
    refusal,
    serving,
    store_flags,
)
from tests.helpers.support import complete

NAMES = "renamed", "retrained", "retokenized", "gone"


def negate(folder, name):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {name: -weights[name]}, folder / "model.safetensors")


def respell(folder, word):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("aabr", word))


@pytest.fixture(scope="module")
def changed(base_folder, tmp_path_factory, new_store_url):
    """A client after the changes. Each model has a session of its name, and a response."""
    root, store_url = tmp_path_factory.mktemp("changed"), new_store_url()
    folders = {name: shutil.copytree(base_folder, root / name) for name in NAMES}
    for name, role in zip(NAMES[1:], "qkv", strict=True):
        negate(folders[name], f"layers.1.{role}")
    respell(folders["gone"], "yyyy")
    flags = "--slots", "2", *store_flags(store_url)
    with serving(root / "data", *folders.values(), *flags) as client:
        logs, responses = {}, {}
        for name in NAMES:
            complete(
                client,
                session=create(client, id=name, model=name),
                prompt=[300, 5, 6],
                max_tokens=0,
            )
            body = {"model": name, "input": "a", "max_output_tokens": 2, "top_logprobs": 1}
            responses[name] = checked(client.post("/v1/responses", json=body))
            logs[name] = log_of(client, name)
        texts = {name: checked(client.get(f"/v1/sessions/{name}/text")) for name in NAMES}
        exports = {name: export(client, name) for name in NAMES}
        exports["tokens"] = export(client, "renamed", state=False)
    folders["renamed"] = folders["renamed"].rename(root / "new-name")
    negate(folders["retrained"], "layers.0.k")
    respell(folders["retokenized"], "zzzz")
    del folders["gone"]
    with serving(root / "data", *folders.values(), *flags) as client:
        client.folders, client.logs, client.texts = folders, logs, texts
        client.exports, client.responses = exports, responses
        yield client


@pytest.mark.parametrize("name", NAMES)
def test_what_was_stored_can_be_read(changed, name):
    assert checked(changed.get(f"/v1/sessions/{name}/text")) == changed.texts[name]
    assert log_of(changed, name) == changed.logs[name]
    response = changed.responses[name]
    assert checked(changed.get(f"/v1/responses/{response['id']}")) == response


def imported(client, data):
    return checked(client.post("/v1/sessions/import", content=data))["id"]


@pytest.mark.parametrize("model", [None, "renamed", "new-name"])
def test_a_renamed_model_goes_on_from_its_snapshots(changed, model):
    folder, log = changed.folders["renamed"], changed.logs["renamed"]
    reply = assert_continues(changed, folder, fork(changed, "renamed"), log, model=model)
    assert cached(reply) >= len(log) - 2
    first = changed.responses["renamed"]
    body = {"model": model, "input": "b", "previous_response_id": first["id"]}
    usage = checked(changed.post("/v1/responses", json=body | {"max_output_tokens": 1}))["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"] - 1


def test_an_export_finds_its_renamed_model(changed):
    folder, log = changed.folders["renamed"], changed.logs["renamed"]
    assert cached(
        assert_continues(changed, folder, imported(changed, changed.exports["renamed"]), log)
    )
    assert_continues(changed, folder, imported(changed, changed.exports["tokens"]), log)


def test_other_weights_rebuild_the_state(changed):
    folder, log = changed.folders["retrained"], changed.logs["retrained"]
    for session in fork(changed, "retrained"), imported(changed, changed.exports["retrained"]):
        assert cached(assert_continues(changed, folder, session, log)) == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [("retokenized", (409, "tokenizer_changed")), ("gone", (404, "model_not_found"))],
)
def test_no_other_model_takes_a_turn(changed, name, expected):
    turn = changed.post("/v1/completions", json={"session": name, "prompt": "a"})
    assert refusal(turn) == expected
    assert log_of(changed, name) == changed.logs[name]
