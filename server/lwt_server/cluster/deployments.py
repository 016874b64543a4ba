"""The Serve applications, and the `build` that `serve deploy` and KubeRay import."""

import math
import os
import shlex
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from lwt_server.api.access import Access
from lwt_server.cluster import ONE_THREAD
from lwt_server.cluster.confinement import keep_replica_port_on_loopback
from lwt_server.cluster.front import Front
from lwt_server.cluster.replica import Replica
from lwt_server.errors import StartError
from lwt_server.limits import MAX_QUEUED_SEQUENCES
from lwt_server.options import Options

_ROUTER = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
# Enough that the app's own queue refuses first.
_MAX_REQUESTS = 4 * MAX_QUEUED_SEQUENCES
_STORING_SECONDS = 20
# Ray's access log holds paths, which hold what clients wrote.
QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def build(arguments: dict[str, str]) -> serve.Application:
    """`flags` are those of `lwt serve`, and its variables are read too."""
    if unknown := arguments.keys() - {"flags"}:
        raise StartError(f"The only argument is flags, not {min(unknown)}.")
    if os.environ.get("RAY_AUTH_MODE", "").lower() not in ("token", "k8s"):
        raise StartError("Ray's ports are open to all: start it with RAY_AUTH_MODE=token.")
    options = Options.parse(shlex.split(arguments.get("flags", "")))
    access = Access.of(options)
    # Where Ray's proxies listen is not known here.
    access.check_address("0.0.0.0", options.allow_unauthenticated)
    ingress = _deployment(_Ingress, "front", options, num_cpus=0)
    return ingress.bind(access, replicas(options))


def replicas(options: Options) -> serve.Application:
    """For the cluster that this process has joined."""
    count, nodes = options.replicas or 1, [node for node in ray.nodes() if node["Alive"]]
    has_gpus = any(node["Resources"].get("GPU") for node in nodes)
    needs: dict[str, Any] = {"num_gpus": 1, "num_cpus": 0}
    if options.device == "cpu" or (options.device == "auto" and not has_gpus):
        cores = [node["Resources"]["CPU"] for node in nodes if "CPU" in node["Resources"]] or [1]
        share = min(min(cores) / math.ceil(count / len(cores)), options.threads or math.inf)
        needs = {"num_cpus": int(share) or math.floor(100 * share) / 100}
        options = replace(options, threads=options.threads or max(1, int(share)))
    if not options.store:
        if len(nodes) > 1:
            raise StartError(
                f"This Ray cluster has {len(nodes)} nodes, and SQLite cannot be shared between "
                "machines: each would have its own sessions. Use --store postgresql://..."
            )
        # Nor may a node that joins later get a replica.
        needs["resources"] = {f"node:{nodes[0]['NodeManagerAddress']}": 0.001}
    deployment = _deployment(Replica, "engine", options, **needs).options(
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER)
    )
    return deployment.bind(options)


def _deployment(kind: type, name: str, options: Options, **needs: Any) -> serve.Deployment:
    return serve.deployment(
        kind,
        name=name,
        num_replicas=options.replicas or 1,
        ray_actor_options=needs | {"runtime_env": {"env_vars": ONE_THREAD}},
        max_ongoing_requests=_MAX_REQUESTS,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=options.drain_seconds + _STORING_SECONDS,
        health_check_period_s=2,
        # Ray replaces a replica after three of these.
        health_check_timeout_s=8,
        max_constructor_retry_count=2,
        logging_config=QUIET,
    )


@serve.ingress()
class _Ingress:
    def __init__(self, access: Access, replicas: DeploymentHandle) -> None:
        keep_replica_port_on_loopback()
        self._front = Front(access, replicas)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._front
