"""Random calls on the sessions of any models, beside the logs that they should leave."""

import random

import pytest

from lwt_engine.shared.settings import PAGE_SIZE
from tests.helpers.oracle import oracle_logprobs
from tests.helpers.sessions import checked, create, delete, export, fork
from tests.helpers.support import complete

ENDLESS = {"prompt": [3, 3], "max_tokens": 250_000, "ignore_eos": True, "stream": True}
SCORING = {"echo": True, "logprobs": 0, "max_tokens": 0}


def words_of(vocabulary):
    """The longest few plain tokens, so that a stop string can end inside one."""
    plain = [t for t, text in enumerate(vocabulary.reply_bytes) if text.strip(b" ").isalpha()]
    return sorted(plain, key=lambda token: -len(vocabulary.reply_bytes[token]))[:4]


def cold_scores(client, model, tokens):
    """Of each token, by the oracle if there is one, and else by a run that uses no snapshot."""
    if model.config.model_type == "lwt":
        return [None, *oracle_logprobs(model.folder, tokens)[range(len(tokens) - 1), tokens[1:]]]
    reply = complete(client, model=model.name, prompt=tokens, cache_prompt=False, **SCORING)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def shown_tokens(vocabulary, sampled, text):
    whole = []
    for token in sampled:
        piece = vocabulary.reply_bytes[token].decode()
        if token in vocabulary.ends or not text.startswith(piece):
            break
        whole.append(token)
        text = text.removeprefix(piece)
    return whole + vocabulary.encode(text, special_tokens=False, continues=True)


class Traffic:
    def __init__(self, models, seed):
        self.random, self.logs = random.Random(seed), {}
        self._models, self._model_of = list(models), {}

    def act(self, client):
        model = self.random.choice(self._models)
        own = [session for session in self.logs if self._model_of[session] is model]
        if not own or self.random.random() < 0.05:
            own.append(session := create(client, model=model.name))
            self.logs[session], self._model_of[session] = [], model
        (action,) = self.random.choices(
            [self.turn, self.score, self.fork, self.abort, self.move, self.delete],
            [8, 3, 2, 1, 1, 1],
        )
        action(client, self.random.choice(own), model)

    def turn(self, client, session, model):
        log, vocabulary = self.logs[session], model.vocabulary
        words = words_of(vocabulary)
        length = self.random.randint(not log, 3)
        if model.config.kv and len(log) < 3 * PAGE_SIZE and self.random.random() < 0.4:
            # To about the end of a page.
            length = max(1, self.random.choice([1, 2]) * PAGE_SIZE - len(log) % PAGE_SIZE - length)
        prompt = self.random.choices(words[:2], k=length)
        pair = vocabulary.spell(self.random.choices(words, k=2)).decode()
        start = self.random.randrange(len(pair) - 1)
        reply = complete(
            client,
            session=session,
            prompt=prompt or "",
            max_tokens=self.random.randint(0, 6),
            stop=self.random.choice([[], *3 * [[pair[start : start + self.random.randint(2, 4)]]]]),
            logit_bias=dict.fromkeys([model.config.eos_token_id, *words], 30),
            logprobs=0,
            seed=self.random.randrange(1000),
        )
        (choice,) = reply["choices"]
        sampled = [vocabulary.labels.index(label) for label in choice["logprobs"]["tokens"]]
        self._check(client, model, reply, log + prompt + sampled, scored=len(sampled))
        assert reply["usage"]["prompt_tokens"] == len(log + prompt)
        log += prompt + shown_tokens(vocabulary, sampled, choice["text"])

    def score(self, client, session, model):
        probe, log = words_of(model.vocabulary)[:2], self.logs[session]
        reply = complete(client, session=session, prompt=probe, **SCORING)
        log += probe
        self._check(client, model, reply, log, scored=len(probe))
        assert reply["usage"]["prompt_tokens"] == len(log)

    def fork(self, client, session, model):
        self._add_copy(fork(client, session), session)

    def abort(self, client, session, model):
        # At the end of a window a reply is whole, and may be stored before the client has left.
        doomed = fork(client, session) if model.config.max_context else session
        with client.stream("POST", "/v1/completions", json=ENDLESS | {"session": doomed}) as reply:
            next(reply.iter_lines())
        if doomed != session:
            delete(client, doomed)

    def move(self, client, session, model):
        moved = checked(client.post("/v1/sessions/import", content=export(client, session)))
        self._add_copy(moved["id"], session)

    def delete(self, client, session, model):
        delete(client, session)
        del self.logs[session]

    def _add_copy(self, copy, session):
        self.logs[copy], self._model_of[copy] = list(self.logs[session]), self._model_of[session]

    def _check(self, client, model, reply, tokens, scored):
        expected = cold_scores(client, model, tokens)[len(tokens) - scored :]
        actual = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert actual == pytest.approx(expected, abs=1e-4)
