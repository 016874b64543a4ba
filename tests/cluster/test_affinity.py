import json
import re

from hypothesis import given
from hypothesis import strategies as st

from lwt_server.cluster.affinity import affinity_of

ids = st.from_regex(r"[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,20}", fullmatch=True)


@given(ids, st.sampled_from(["utf-8", "utf-8-sig"]))
def test_a_session_has_one_key_wherever_its_id_is(session, encoding):
    body = json.dumps({"prompt": '"session": "other"', "session": session}).encode(encoding)
    keys = {affinity_of("POST", "/v1/completions", body)}
    keys.add(affinity_of("GET", f"/v1/sessions/{session}", b""))
    keys.add(affinity_of("POST", f"/v1/sessions/{session}/fork", b'{"id": "x"}'))
    assert len(keys) == 1


@given(st.text(), st.binary() | st.sampled_from([b"[" * 9999, b'{"a":' * 9999, b'{"session":1}']))
def test_no_request_puts_its_text_in_a_key(path, body):
    assert re.fullmatch("[0-9a-f]{8}", affinity_of("POST", f"/v1/sessions/{path}", body))
