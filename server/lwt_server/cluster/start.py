"""Starts or joins Ray for `lwt serve --replicas`. Ray reads its settings when it is imported."""

import atexit
import contextlib
import os
import secrets
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import joblib

from lwt_server.catalog.catalog import Catalog
from lwt_server.cluster import ONE_THREAD
from lwt_server.errors import StartError
from lwt_server.options import Options
from lwt_server.service import Servable
from lwt_server.store.database import Database

_ANY_CLUSTER = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or a call that comes after the stop would start another Ray, with none of our settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
_PLAIN_LOGS = {
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "GRPC_VERBOSITY": "ERROR",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}
# Despite its name, this is what keeps a cluster on loopback on any system.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A replica that hangs would hold its streams and its GPU for the length of a drain.
_LOCAL_CLUSTER = _LOOPBACK | {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


def start_cluster(options: Options) -> Servable:
    # Replicas have another working folder.
    models = [str(Path(m).absolute()) if Path(m).exists() else m for m in options.models or ()]
    options = replace(options, models=models, data_dir=options.data_dir.expanduser().absolute())
    # Here, so that models are fetched once, and a mistake is reported before Ray starts.
    catalog = Catalog.of(options)
    Database(options.data_dir, options.store).close()
    os.environ.update(_PLAIN_LOGS | ONE_THREAD | dict(os.environ) | _ANY_CLUSTER)
    gpus = None
    if options.ray_address in (None, "local"):
        os.environ.update(_LOCAL_CLUSTER, RAY_AUTH_TOKEN=secrets.token_hex(32))
        gpus = _local_gpus(options)
    try:
        from lwt_server.cluster.driver import Cluster, join_ray, start_ray
    except ImportError as error:
        raise StartError.needs_cluster_extra("--replicas", error) from None
    atexit.register((leaving := contextlib.ExitStack()).close)
    if gpus is None:
        join_ray(options.ray_address)
    else:
        start_ray(joblib.cpu_count(only_physical_cores=True), gpus, leaving)
    # Ray's handler would turn a clean stop into a failure's exit status.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return Cluster(options, catalog, leaving)


def _local_gpus(options: Options) -> int:
    """As torch counts them: with ROCm from wheels alone, Ray finds none."""
    gpus = 0
    if options.device != "cpu":
        count = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True)
        gpus = 0 if count.returncode else int(count.stdout.split()[-1])
    if (gpus or options.device == "gpu") and gpus < (options.replicas or 1):
        raise StartError(
            f"Each replica takes a GPU, and this machine has {gpus}. Ask for fewer, or use "
            "--device cpu."
        )
    if "ROCR_VISIBLE_DEVICES" in os.environ:
        # Ray refuses that variable on its own.
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    return gpus
