"""What `lwt serve --replicas` serves: its own process is the front, so there is no Ray proxy."""

import asyncio
import contextlib
import logging
import os
import re
import socket
from collections import Counter
from tempfile import TemporaryDirectory

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatusOverview
from starlette.types import ASGIApp

from lwt_server.api.access import Access
from lwt_server.catalog.catalog import Catalog
from lwt_server.cluster.confinement import leave_out_usage_process
from lwt_server.cluster.deployments import QUIET, replicas
from lwt_server.cluster.front import Front
from lwt_server.errors import StartError
from lwt_server.options import Options

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 1 << 30
_POLL_SECONDS = 0.25
_TELLING_SECONDS, _STOP_SECONDS, _DELETING_SECONDS = 3, 20, 5


def start_ray(cores: int, gpus: int, leaving: contextlib.ExitStack) -> None:
    leave_out_usage_process()
    ray.init(
        "local",
        num_cpus=cores,
        num_gpus=gpus,
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.WARNING,
        # Ray's own folder is open to all users, and is never emptied.
        _temp_dir=leaving.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)),
    )


def join_ray(address: str | None) -> None:
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, RayError, ValueError) as error:
        raise StartError(f"Cannot join the Ray cluster: {error}") from None


class Cluster:
    def __init__(self, options: Options, catalog: Catalog, leaving: contextlib.ExitStack) -> None:
        leaving.callback(ray.shutdown)
        self._front, self.catalog, self._leaving = Front(Access.of(options)), catalog, leaving
        self.app: ASGIApp = self._front
        self._replicas = replicas(options)
        # By its address, so that a server takes over what one that was killed has left running.
        self._name = f"lwt-{socket.gethostname()}-{options.host}-{options.port or os.getpid()}"
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
        # The controller would repeat each replica's error inside pages of tracebacks. A cluster
        # that already runs Serve keeps its own settings.
        serve.start(proxy_location="Disabled", logging_config=QUIET | {"log_level": "CRITICAL"})

    async def start(self) -> str:
        # Not `serve.run` on a thread: that cannot be cancelled, and would outlive Ray.
        target = serve.RunTarget(self._replicas, self._name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        await self._until_running()
        kinds = Counter(await handle.broadcast("hardware").results_async())
        self._front.replicas = handle
        return "; ".join(f"{count} x {kind}" for kind, count in kinds.items())

    async def watch(self) -> None:
        """Ray replaces the replicas that die."""
        await asyncio.Future()

    async def drain(self) -> None:
        await self._tell_all("drain", _TELLING_SECONDS)

    async def stop(self) -> None:
        await self._tell_all("stop", _STOP_SECONDS)

    async def close(self) -> None:
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            # Ray would wait out a whole drain for a replica that hangs or has found no room.
            async with asyncio.timeout(_DELETING_SECONDS):
                await asyncio.to_thread(serve.delete, self._name, _blocking=False)
                while await self._overview():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
        self._leaving.close()
        # Serve's router may have one more poll queued, which can only fail now.
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)

    async def _until_running(self) -> None:
        has_warned = False
        while application := await self._overview():
            if application.status == "RUNNING":
                return
            report = "".join(part.message for part in application.deployments.values())
            if application.status == "DEPLOY_FAILED":
                # Ray wraps a replica's own sentence in tracebacks.
                causes = re.findall(r"StartError: (.*)", report)
                raise StartError(causes[-1] if causes else f"{application.message} {report}")
            if "to be scheduled" in report and not has_warned:
                has_warned = True
                logger.warning("Ray has no room for a replica yet. %s", report)
            await asyncio.sleep(_POLL_SECONDS)
        raise StartError("The application was deleted from the Ray cluster.")

    async def _overview(self) -> ApplicationStatusOverview | None:
        return (await asyncio.to_thread(serve.status)).applications.get(self._name)

    async def _tell_all(self, method: str, seconds: float) -> None:
        if handle := self._front.replicas:
            with contextlib.suppress(RayError, RayServeException, TimeoutError):
                told = handle.broadcast(method)
                await told.results_async(timeout_s=seconds, return_exceptions=True)
