"""The `lwt` command."""

import logging
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lwt_engine import wire
from lwt_engine.errors import EngineError
from lwt_engine.settings import DEFAULT_POOL_BYTES, MOST_SLOTS, Budgets, Device, Weights
from lwt_server.importing import commands

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

CACHE_GPU, CACHE_MEMORY, CACHE_DISK = 512 << 20, 1 << 30, 8 << 30
RESPONSE_DISK = 4 << 30
DEFAULT_DATA_DIR = Path("~/.local/share/lwt")
DataDir = Annotated[
    Path, Option(envvar="LWT_DATA_DIR", help="Holds the sessions, and models/ to look names up in.")
]
DeviceChoice = Annotated[
    Device, Option(envvar="LWT_DEVICE", help="auto takes a GPU if there is one; gpu demands it.")
]


def _byte_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return min(int(TypeAdapter(ByteSize).validate_python(text)), sys.maxsize)
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MB or 4GiB.") from None


def _size_option(variable: str, meaning: str, default: int) -> Any:
    shown = f"{default / 2**30:g}GiB"
    return Option(
        envvar=variable, parser=_byte_size, metavar="SIZE", show_default=shown, help=meaning
    )


@app.callback()
def main() -> None:
    """An OpenAI-compatible server for recurrent language models."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lwt_server").setLevel(logging.INFO)


@app.command()
def serve(
    models: Annotated[
        list[str] | None,
        Argument(
            envvar="LWT_MODELS",
            metavar="MODEL",
            help="Folders, files, names or Hugging Face ids. The first is the default.",
            show_default="lwt-nano",
        ),
    ] = None,
    host: Annotated[str, Option(envvar="LWT_HOST", help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(envvar="LWT_PORT", min=0, max=65535, help="Port; 0 takes a free one.")
    ] = 8000,
    allow_host: Annotated[
        list[str] | None,
        Option(envvar="LWT_ALLOW_HOST", help="A name to answer to, beside localhost; repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(envvar="LWT_ALLOW_ORIGIN", help="A site whose pages may call (CORS); repeatable."),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        Option(envvar="LWT_API_KEYS", help="A key that callers may present; repeatable."),
    ] = None,
    allow_unauthenticated: Annotated[
        bool,
        Option(
            "--allow-unauthenticated",
            envvar="LWT_ALLOW_UNAUTHENTICATED",
            help="Listen beyond loopback with no key.",
        ),
    ] = False,
    drain_seconds: Annotated[
        float,
        Option(envvar="LWT_DRAIN_SECONDS", min=0, help="How long SIGTERM lets requests finish."),
    ] = 30,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    device: DeviceChoice = "auto",
    weights: Annotated[
        Weights, Option(envvar="LWT_WEIGHTS", help="int8 is faster and smaller, and less exact.")
    ] = "float16",
    graphs: Annotated[
        bool, Option(envvar="LWT_GRAPHS", help="Replay a GPU's steps as graphs.")
    ] = True,
    pool_memory: Annotated[
        int, _size_option("LWT_POOL_MEMORY", "Memory for running sequences.", DEFAULT_POOL_BYTES)
    ] = DEFAULT_POOL_BYTES,
    cache_gpu: Annotated[
        int, _size_option("LWT_CACHE_GPU", "GPU memory for snapshots.", CACHE_GPU)
    ] = CACHE_GPU,
    cache_memory: Annotated[
        int, _size_option("LWT_CACHE_MEMORY", "Memory for snapshots.", CACHE_MEMORY)
    ] = CACHE_MEMORY,
    cache_disk: Annotated[
        int, _size_option("LWT_CACHE_DISK", "Disk for sessions' snapshots.", CACHE_DISK)
    ] = CACHE_DISK,
    response_disk: Annotated[
        int, _size_option("LWT_RESPONSE_DISK", "Disk for stored responses' text.", RESPONSE_DISK)
    ] = RESPONSE_DISK,
    slots: Annotated[
        int | None,
        Option(
            envvar="LWT_SLOTS",
            min=1,
            max=MOST_SLOTS,
            help="Sequences that each model runs at once; by default, all that fit the pool.",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        Option(
            envvar="LWT_THREADS", min=1, help="Threads of the CPU kernels; by default, one a core."
        ),
    ] = None,
) -> None:
    """Serve models over HTTP."""
    # Imported here so that --help answers at once.
    from lwt_server.access import Access
    from lwt_server.catalog import Catalog
    from lwt_server.engine_client import EngineClient
    from lwt_server.engine_process import Launcher
    from lwt_server.errors import StartError
    from lwt_server.serve import Server
    from lwt_server.sessions.database import Database
    from lwt_server.sessions.service import Sessions

    try:
        origins = [origin.rstrip("/").lower() for origin in allow_origin or ()]
        access = Access(api_key or [], [host, *(allow_host or ())], origins)
        access.check_address(host, allow_unauthenticated)
        catalog = Catalog(models or [], data_dir)
        folders = [str(model.folder) for model in catalog.models.values()]
        ends = [sorted(model.vocabulary.ends) for model in catalog.models.values()]
        cache = Budgets(cache_memory, cache_gpu)
        load = wire.Load(folders, ends, device, pool_memory, slots, threads, cache, weights)
        engine = EngineClient(Launcher(load, graphs))
        sessions = Sessions(Database(data_dir), catalog, engine, cache_disk, response_disk)
        server = Server(catalog, sessions, access, (host, port), drain_seconds)
        server.run()
        if server.failure:
            raise server.failure
    except (EngineError, StartError) as error:
        raise SystemExit(f"Error: {error}") from None


app.command("import")(commands.import_model)
app.command()(commands.inspect)


@app.command()
def doctor(
    model: Annotated[
        str | None, Argument(help="A model, as for serve; by default, an untrained LWT-80M.")
    ] = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    device: DeviceChoice = "auto",
) -> None:
    """Check this machine's GPU, its setup and the kernels, and time them."""
    from lwt_server.engine_process import describe_exit, engine_environment
    from lwt_server.sources.locate import locate

    try:
        folder = [locate(model, data_dir)[0].folder] if model else []
    except EngineError as error:
        raise SystemExit(f"Error: {error}") from None
    command = [sys.executable, "-P", "-m", "lwt_engine.doctor", "--device", device]
    status = subprocess.call([*command, *folder], env=engine_environment())
    if status < 0:
        raise SystemExit(f"FAULT: the check after the last line {describe_exit(status)}.")
    raise SystemExit(status)
