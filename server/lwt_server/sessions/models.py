"""Finds the model that a session goes on with, and its tokens' texts even if there is none."""

import zlib
from typing import NamedTuple

import msgspec

from lwt_server.catalog.catalog import Catalog, ServedModel
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.offload import offload
from lwt_server.store import models
from lwt_server.store.database import Database
from lwt_server.store.records import ModelName, Session


class TokenTexts(NamedTuple):
    """The lists of a `Vocabulary`. As compressed MessagePack, part of the store's format."""

    spellings: list[bytes]
    reply_bytes: list[bytes]
    labels: list[str]

    @classmethod
    def of(cls, model: ServedModel) -> "TokenTexts":
        vocabulary = model.vocabulary
        return cls(vocabulary.spellings, vocabulary.reply_bytes, vocabulary.labels)

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), level=1)

    @classmethod
    def decode(cls, data: bytes) -> "TokenTexts":
        return msgspec.msgpack.decode(zlib.decompress(data), type=cls)


class SessionModels:
    def __init__(self, database: Database, catalog: Catalog, engine: EngineClient) -> None:
        self._database, self._catalog, self._engine = database, catalog, engine
        self.last_weights: dict[ModelName, str] = {}
        """Of every model that has been served with this store."""

    async def recall(self) -> None:
        self.last_weights = await self._database.read(models.known_weights)

    async def remember_served(self) -> None:
        tokenizers = await self._database.read(models.known_tokenizers)
        for model in self._catalog.models.values():
            name, weights = _name_of(model), self._engine.fingerprint(model.index)
            if self.last_weights.get(name) != weights:
                await self._database.write(models.remember_weights, name, weights)
                self.last_weights[name] = weights
            if name.tokenizer not in tokenizers:
                texts = TokenTexts.of(model)
                encoded = await offload(texts.encode, len(texts.labels))
                await self._database.write(models.remember_vocabulary, name.tokenizer, encoded)

    def served_for(self, session: Session) -> ServedModel | None:
        """The one of its name or else of its weights, if that has its tokenizer."""
        name = ModelName(session.model, session.tokenizer)
        if (model := self._catalog.models.get(session.model)) and _name_of(model) == name:
            return model
        return self.with_weights(self.last_weights.get(name), session.tokenizer)

    def with_weights(self, weights: str | None, tokenizer: str) -> ServedModel | None:
        for model in self._with_tokenizer(tokenizer):
            if weights and self._engine.fingerprint(model.index) == weights:
                return model
        return None

    def refusal(self, session: Session) -> ApiError:
        """Why none is served for it."""
        if session.model in self._catalog.models:
            message = (
                f"This session was made with another tokenizer than {session.model} has now, so "
                "its tokens would mean other text. Serve the model that it was made with."
            )
            return ApiError(409, message, "session", "tokenizer_changed")
        message = f"This session's model, {session.model}, is not being served under any name."
        return ApiError(404, message, "model", "model_not_found")

    async def token_texts(self, session: Session) -> TokenTexts:
        if served := self._with_tokenizer(session.tokenizer):
            return TokenTexts.of(served[0])
        encoded = await self._database.read(models.find_vocabulary, session.tokenizer)
        if encoded is None:
            raise self.refusal(session)
        return await offload(lambda: TokenTexts.decode(encoded), len(encoded))

    def _with_tokenizer(self, tokenizer: str) -> list[ServedModel]:
        return [m for m in self._catalog.models.values() if m.vocabulary.fingerprint == tokenizer]


def _name_of(model: ServedModel) -> ModelName:
    return ModelName(model.name, model.vocabulary.fingerprint)
