"""What the store remembers of the models that have been served."""

from sqlalchemy import Connection, select

from lwt_server.store.records import ModelName
from lwt_server.store.tables import models, vocabularies


def known_weights(connection: Connection) -> dict[ModelName, str]:
    rows = connection.execute(select(models))
    return {ModelName(row.name, row.tokenizer): row.weights for row in rows}


def remember_weights(connection: Connection, model: ModelName, weights: str) -> None:
    connection.execute(models.delete().filter_by(**model._asdict()))
    connection.execute(models.insert(), model._asdict() | {"weights": weights})


def known_tokenizers(connection: Connection) -> set[str]:
    return set(connection.scalars(select(vocabularies.c.tokenizer)))


def remember_vocabulary(connection: Connection, tokenizer: str, token_texts: bytes) -> None:
    if tokenizer not in known_tokenizers(connection):
        row = {"tokenizer": tokenizer, "token_texts": token_texts}
        connection.execute(vocabularies.insert(), row)


def find_vocabulary(connection: Connection, tokenizer: str) -> bytes | None:
    query = select(vocabularies.c.token_texts).filter_by(tokenizer=tokenizer)
    token_texts: bytes | None = connection.scalar(query)
    return token_texts
