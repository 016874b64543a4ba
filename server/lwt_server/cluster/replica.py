"""The server's own app and engine, in a Ray Serve replica."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import AsyncIterator

from ray import serve
from starlette.types import Message, Scope

from lwt_engine.errors import EngineError
from lwt_server.cluster.confinement import keep_replica_port_on_loopback
from lwt_server.errors import StartError
from lwt_server.options import Options
from lwt_server.service import Service
from lwt_server.sessions import export_format

# Ray takes longer over a batch than the engine over a token. So once a reply is under way, its
# tokens gather between batches, for longer on a busy replica. Its end waits for nothing.
_PROMPT_BATCHES = 2
_SECONDS_PER_REQUEST, _MIN_SECONDS, _MAX_SECONDS = 0.003, 0.02, 0.1
_DEPOSIT_SECONDS = 15


class Replica:
    async def __init__(self, options: Options) -> None:  # type: ignore[misc]
        keep_replica_port_on_loopback()
        logger = logging.getLogger("lwt_server")
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
        self._requests: set[asyncio.Future[None]] = set()
        self._deposits: dict[str, bytes] = {}
        try:
            self._service = await asyncio.to_thread(Service, options)
            self._hardware = await self._service.start()
        except (EngineError, StartError) as error:
            logger.error("This replica cannot start. %s", error)
            raise StartError(str(error)) from None
        self._watching = asyncio.create_task(self._service.watch())

    async def deposit(self, body: bytes) -> str:
        """Returns a ticket that `answer` takes in place of the body."""
        ticket = uuid.uuid4().hex
        self._deposits[ticket] = body
        asyncio.get_running_loop().call_later(_DEPOSIT_SECONDS, self._deposits.pop, ticket, b"")
        return ticket

    async def answer(self, scope: Scope, body: bytes | str) -> AsyncIterator[list[Message]]:
        """What the app sends, in batches. The first is empty, and says that it has arrived.

        There are none for a ticket that is not this replica's.
        """
        if isinstance(body, str):
            if body not in self._deposits:
                return
            body = self._deposits.pop(body)
        sent, gone = asyncio.Queue[Message | None](), asyncio.Event()
        unread: list[Message] = [{"type": "http.request", "body": body}]
        del body

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await gone.wait()
            return {"type": "http.disconnect"}

        # Not cancelled with this call: the app hears of a disconnect as it does on one server.
        request = asyncio.ensure_future(self._service.app(scope, receive, sent.put))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        request.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            yield []
            for count in itertools.count():
                batch = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if messages := [message for message in batch if message]:
                    yield messages
                if batch[-1] is None:
                    return
                if count >= _PROMPT_BATCHES:
                    pause = max(_MIN_SECONDS, _SECONDS_PER_REQUEST * len(self._requests))
                    await asyncio.wait([request], timeout=min(pause, _MAX_SECONDS))
        finally:
            gone.set()

    async def answer_whole(self, scope: Scope) -> tuple[str, list[Message]]:
        messages = [message async for batch in self.answer(scope, b"") for message in batch]
        return serve.get_replica_context().replica_id.unique_id, messages

    async def hardware(self) -> str:
        return self._hardware

    async def max_import_bytes(self) -> int:
        return export_format.max_bytes(
            model.config for model in self._service.catalog.models.values()
        )

    async def drain(self) -> None:
        await self._service.drain()

    async def stop(self) -> None:
        await self._service.stop()

    async def check_health(self) -> None:
        """Ray replaces a replica whose engine cannot be restarted."""
        if self._watching.done():
            await self._watching

    async def __del__(self) -> None:
        if hasattr(self, "_watching"):
            await self._service.stop()
            await self._service.close()
