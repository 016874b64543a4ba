"""The key by which Ray's router sends a conversation's requests to one replica."""

import codecs
import contextlib
import re
import secrets
from hashlib import sha256

import msgspec

from lwt_server.sessions.responses import ID_PREFIX

_DIGITS = 8
_SESSION_PATH = re.compile("/v1/sessions/([^/]+)")
_RESPONSE_ID = re.compile(f"(?:/v1/responses/)?{ID_PREFIX}([0-9a-f]{{{_DIGITS}}})")


class _Ids(msgspec.Struct):
    session: str | None = None
    previous_response_id: str | None = None


def affinity_of(method: str, path: str, body: bytes) -> str:
    """A response's id begins with its key, so a whole chain has the key of its first request."""
    ids, is_import = _Ids(), (method, path) == ("POST", "/v1/sessions/import")
    if body and not is_import:
        # The replica says what is wrong with it.
        with contextlib.suppress(ValueError, RecursionError):
            ids = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=_Ids)
    in_path = None if is_import else _SESSION_PATH.match(path)
    if session := in_path[1] if in_path else ids.session:
        return sha256(session.encode()).hexdigest()[:_DIGITS]
    if response := _RESPONSE_ID.match(ids.previous_response_id or path):
        return response[1]
    return secrets.token_hex(_DIGITS // 2)
