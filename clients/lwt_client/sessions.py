"""What the openai SDK lacks. Errors, retries and timeouts are the SDK's own."""

import uuid
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from openai import BaseModel, OpenAI
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam

Messages = str | Iterable[ChatCompletionMessageParam]
"""Only the new ones. A string is one message from the user."""

_PAGE = 1000


class SessionInfo(BaseModel):
    id: str
    model: str
    created_at: int
    updated_at: int
    turns: int
    tokens: int


class _Page(BaseModel):
    data: list[SessionInfo]
    has_more: bool


class _Text(BaseModel):
    text: str


@dataclass(frozen=True)
class Sessions:
    client: OpenAI

    def create(
        self, id: str | None = None, *, model: str | None = None, cache_salt: str | None = None
    ) -> "Session":
        body = {"id": id, "model": model, "cache_salt": cache_salt}
        return _open(self.client, self.client.post("/sessions", cast_to=SessionInfo, body=body))

    def resume(self, id: str) -> "Session":
        return _open(self.client, self.client.get(_path(id), cast_to=SessionInfo))

    def import_(self, data: bytes, id: str | None = None, *, model: str | None = None) -> "Session":
        """`data` is what `Session.export` gave."""
        query = {name: value for name, value in {"id": id, "model": model}.items() if value}
        headers = {"Content-Type": "application/octet-stream"}
        info = self.client.post(
            "/sessions/import",
            cast_to=SessionInfo,
            content=data,
            options={"params": query, "headers": headers},
        )
        return _open(self.client, info)

    def __iter__(self) -> Iterator[SessionInfo]:
        """By id, descending, which puts the newest generated id first."""
        query: dict[str, object] = {"limit": _PAGE}
        while True:
            page = self.client.get("/sessions", cast_to=_Page, options={"params": query})
            yield from page.data
            if not page.has_more:
                return
            query["after"] = page.data[-1].id


@dataclass(frozen=True)
class Session:
    """A turn takes any of the API's fields. It is appended once, however often the SDK retries.

    To repeat a call yourself as safely, give both the same `idempotency_key`.
    """

    client: OpenAI
    id: str
    model: str

    def complete(
        self, prompt: str | list[int], *, idempotency_key: str | None = None, **fields: Any
    ) -> Completion:
        return self.client.completions.create(
            model=self.model,
            prompt=prompt,
            extra_body=self._body(fields),
            extra_headers=_keyed(idempotency_key),
        )

    def chat(
        self, messages: Messages, *, idempotency_key: str | None = None, **fields: Any
    ) -> ChatCompletion:
        return self.client.chat.completions.create(
            model=self.model,
            messages=_listed(messages),
            extra_body=self._body(fields),
            extra_headers=_keyed(idempotency_key),
        )

    def stream(
        self, messages: Messages, *, idempotency_key: str | None = None, **fields: Any
    ) -> Generator[str, None, None]:
        """A chat reply's text. Leaving early drops the turn, unless the server has finished it."""
        with self.client.chat.completions.create(
            model=self.model,
            messages=_listed(messages),
            stream=True,
            extra_body=self._body(fields),
            extra_headers=_keyed(idempotency_key),
        ) as chunks:
            for chunk in chunks:
                yield from filter(None, (choice.delta.content for choice in chunk.choices))

    def info(self) -> SessionInfo:
        return self.client.get(_path(self.id), cast_to=SessionInfo)

    def text(self, last: int = 2048) -> str:
        """Of its `last` tokens, as the model read them."""
        path = f"{_path(self.id)}/text"
        return self.client.get(path, cast_to=_Text, options={"params": {"last": last}}).text

    def fork(self, id: str | None = None) -> "Session":
        info = self.client.post(f"{_path(self.id)}/fork", cast_to=SessionInfo, body={"id": id})
        return _open(self.client, info)

    def export(self, *, state: bool = True) -> bytes:
        """A safetensors file. Without the state, it also suits other weights."""
        path = f"{_path(self.id)}/export"
        return self.client.get(path, cast_to=bytes, options={"params": {"state": state}})

    def delete(self) -> None:
        self.client.delete(_path(self.id), cast_to=object)

    def _body(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "stream" in fields:
            raise TypeError("To stream a reply, call Session.stream.")
        return fields | {"session": self.id}


def _open(client: OpenAI, info: SessionInfo) -> Session:
    return Session(client, info.id, info.model)


def _path(id: str) -> str:
    # As part of a path, these would name another route.
    if not id.strip(".") or "/" in id:
        raise ValueError(f"{id!r} is not a session's id.")
    return f"/sessions/{quote(id, safe='')}"


def _keyed(key: str | None) -> dict[str, str]:
    return {"Idempotency-Key": key or uuid.uuid4().hex}


def _listed(messages: Messages) -> list[ChatCompletionMessageParam]:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
