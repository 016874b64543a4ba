"""A session of a hybrid model, whose pages reach the other replica through PostgreSQL."""

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers.families import write_tiny
from tests.helpers.sessions import create, delete, fork, serving, snapshot_bytes
from tests.helpers.support import complete
from tests.sessions.test_paged_sessions import TEXT, assert_goes_on


def test_forks_on_either_replica_go_on_from_the_stored_pages(tmp_path, store_url):
    folder = write_tiny(tmp_path / "hybrid", "qwen3_5")
    flags = "--replicas", "2", "--store", store_url, "--slots", "2"
    with serving(tmp_path / "data", folder, *flags) as client:
        complete(client, session=(parent := create(client)), prompt=TEXT, max_tokens=0)
        forks = [fork(client, parent) for _ in range(16)]
        for session in forks:
            assert assert_goes_on(client, "hybrid", session, TEXT) == len(TEXT) - 1
        families = text_string_to_metric_families(client.get("/metrics").text)
        hits = [s for f in families for s in f.samples if s.name == "lwt_cached_tokens_total"]
        assert len({sample.labels["replica"] for sample in hits if sample.value}) == 2
        for session in parent, *forks:
            delete(client, session)
        assert snapshot_bytes(client)["disk"] == 0
