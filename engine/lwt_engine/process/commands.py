"""Takes the server's commands off the socket, and carries them out between steps."""

import contextlib
import queue
import socket
import threading
from concurrent.futures import Future
from typing import NamedTuple

import torch

from lwt_engine.diagnostics.tracing import TracingEngine
from lwt_engine.engine import Engine, refusal
from lwt_engine.errors import RequestError
from lwt_engine.messages import Request, Update
from lwt_engine.shared import wire
from lwt_engine.shared.grammars import Matcher


class _Compiled(NamedTuple):
    """Requests whose grammar has been compiled, or has failed to."""

    engine: Engine
    requests: list[Request]
    grammar: Future[Matcher]


class Commands:
    def __init__(self, connection: socket.socket, engines: list[Engine]) -> None:
        self._engines = engines
        self._queue = queue.SimpleQueue[wire.Command | _Compiled | None]()
        self._compiling: dict[int, Future[Matcher]] = {}
        # A command can hold a state, and no step should wait for that to arrive.
        threading.Thread(target=self._read, args=(connection,), daemon=True).start()

    def is_empty(self) -> bool:
        return self._queue.empty()

    def obey_next(self) -> list[Update]:
        """Waits for one. Raises `ConnectionError` once the server has gone."""
        match self._queue.get():
            case None:
                raise ConnectionResetError
            case wire.Submit(model, requests, traced=False):
                return self._submit(self._engines[model], requests)
            case wire.Submit(model, requests):
                try:
                    return self._submit(self._tracer(model), requests)
                except torch.OutOfMemoryError:
                    return [
                        Update(r.id, error="The GPU has no room for a trace.") for r in requests
                    ]
            case _Compiled() as compiled:
                return self._add_compiled(compiled)
            case wire.Fill(model, request_id, data):
                return self._engines[model].fill(request_id, data)
            case wire.Abort(ids):
                self._abort(ids)
            case wire.Pin(referrer, names):
                for engine in self._engines:
                    engine.snapshots.pin(referrer, names)
            case wire.Forget(referrer):
                for engine in self._engines:
                    engine.snapshots.forget(referrer)
        return []

    def _read(self, connection: socket.socket) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    self._queue.put(wire.decode_command(wire.receive(connection)))
        finally:
            self._queue.put(None)

    def _submit(self, engine: Engine, requests: list[Request]) -> list[Update]:
        """The requests of one command have one grammar, and wait for it outside the engine."""
        first = requests[0]
        if not (first.grammar and engine.grammars):
            return _add(engine, requests)
        grammar = engine.grammars.compile(first.grammar, first.owner)
        self._compiling |= {request.id: grammar for request in requests}
        grammar.add_done_callback(lambda _: self._queue.put(_Compiled(engine, requests, grammar)))
        return []

    def _add_compiled(self, compiled: _Compiled) -> list[Update]:
        requests = [r for r in compiled.requests if self._compiling.pop(r.id, None)]
        if not requests:
            return []
        try:
            grammar = compiled.grammar.result()
        except RequestError as error:
            return [refusal(request.id, error) for request in requests]
        return [Update(requests[0].id), *_add(compiled.engine, requests, grammar)]

    def _abort(self, ids: list[int]) -> None:
        for request_id in ids:
            # Until their grammar is ready, requests are only aborted all together.
            if grammar := self._compiling.pop(request_id, None):
                grammar.cancel()
            for engine in self._engines:
                engine.abort(request_id)

    def _tracer(self, model: int) -> Engine:
        """Made when first needed, and then stepped with the models' own engines."""
        for other in self._engines:
            if isinstance(other, TracingEngine) and other.config is self._engines[model].config:
                return other
        self._engines.append(TracingEngine(self._engines[model]))
        return self._engines[-1]


def _add(engine: Engine, requests: list[Request], grammar: Matcher | None = None) -> list[Update]:
    refusals = []
    for request in requests:
        try:
            engine.add(request, grammar)
        except RequestError as error:
            refusals.append(refusal(request.id, error))
    return refusals
