"""Runs the HTTP server and what it serves together, and ends them together."""

import asyncio
import ipaddress
import json
import logging
import math
import shlex
import signal
import socket
import time
from types import FrameType

import uvicorn

from lwt_server.api.access import Access
from lwt_server.api.connection import Connection
from lwt_server.catalog.catalog import ServedModel
from lwt_server.limits import KEEP_ALIVE_SECONDS
from lwt_server.options import Options
from lwt_server.service import Servable, Service

logger = logging.getLogger(__name__)


def run(options: Options) -> None:
    Access.of(options).check_address(options.host, options.allow_unauthenticated)
    served: Servable
    if options.replicas:
        from lwt_server.cluster.start import start_cluster

        served = start_cluster(options)
    else:
        served = Service(options)
    server = Server(served, options)
    server.run()
    if server.failure:
        raise server.failure


class Server(uvicorn.Server):
    def __init__(self, served: Servable, options: Options) -> None:
        address = options.host, options.port
        super().__init__(
            uvicorn.Config(
                served.app,
                *address,
                log_level="warning",
                lifespan="off",
                http=Connection,
                ws="none",
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=5,
            )
        )
        self._served, self._options = served, options
        self._is_ready = self._is_draining = False
        self._drain_until = math.inf
        self.failure: Exception | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        logger.info("Loading %s. A first start also compiles kernels.", self._model_names)
        self._supervisor = asyncio.create_task(self._supervise())

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM only refuses new work: telling uvicorn would cut every stream."""
        if sig == signal.SIGTERM and self._is_ready and self._drain_until == math.inf:
            self._drain_until = time.monotonic() + self._options.drain_seconds
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if self._drain_until < math.inf and not self._is_draining:
            self._is_draining = True
            await self._served.drain()
        is_drained = self._is_draining and not self.server_state.tasks
        if is_drained or time.monotonic() >= self._drain_until:
            super().handle_exit(signal.SIGTERM, None)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._supervisor.cancel()
        # First, so that each open request gets an error and not a silently short reply.
        await self._served.stop()
        await super().shutdown(sockets)
        await asyncio.wait([self._supervisor])
        # Here, because uvicorn ends the process by raising its signal again.
        await self._served.close()

    @property
    def _model_names(self) -> str:
        return ", ".join(self._served.catalog.models)

    async def _supervise(self) -> None:
        try:
            self._announce(await self._served.start())
            self._is_ready = True
            await self._served.watch()
        except Exception as error:
            self.failure = error
        finally:
            self.should_exit = True

    def _announce(self, hardware: str) -> None:
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        own = "localhost" if ipaddress.ip_address(host).is_unspecified else host
        listening, url = (f"http://{f'[{h}]' if ':' in h else h}:{port}" for h in (host, own))
        route, body = _first_request(self._served.catalog.find(None))
        key = ' -H "Authorization: Bearer $LWT_API_KEY"' if self._options.keys else ""
        curl = f"curl {shlex.quote(f'{url}/v1/{route}')}{key} -d '{json.dumps(body)}'"
        logger.info(
            "Serving %s (%s) at %s\n  Playground: %s/\n  Try: %s",
            *(self._model_names, hardware, listening, url, curl),
        )


def _first_request(model: ServedModel) -> tuple[str, dict[str, object]]:
    """A route and a body that show what the model can do."""
    question = "What is the capital of France?"
    # microgpt has a chat template too, but no room for a question.
    if model.chat_template and (model.config.max_context or math.inf) > 4 * len(question):
        return "chat/completions", {"messages": [{"role": "user", "content": question}]}
    return "completions", {"prompt": question if model.config.template else ""}
