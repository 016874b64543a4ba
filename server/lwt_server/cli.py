"""The `lwt` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lwt_engine import wire
from lwt_engine.errors import EngineError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """An OpenAI-compatible server for recurrent language models."""


@app.command()
def serve(
    models: Annotated[
        list[str] | None,
        Argument(
            envvar="LWT_MODELS",
            metavar="MODEL",
            help="Model folders or names. The first is the default; with none, lwt-nano.",
        ),
    ] = None,
    host: Annotated[str, Option(envvar="LWT_HOST", help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(envvar="LWT_PORT", min=0, max=65535, help="Port; 0 takes a free one.")
    ] = 8000,
    data_dir: Annotated[
        Path, Option(envvar="LWT_DATA_DIR", help="Model names are looked up in its models/.")
    ] = Path("~/.local/share/lwt"),
    slots: Annotated[
        int, Option(envvar="LWT_SLOTS", min=1, help="Sequences that each model runs at once.")
    ] = 64,
    threads: Annotated[
        int | None,
        Option(envvar="LWT_THREADS", min=1, help="Compute threads; by default, one a core."),
    ] = None,
) -> None:
    """Serve models over HTTP."""
    # Imported here so that --help answers at once.
    from lwt_server.catalog import Catalog
    from lwt_server.engine_client import EngineClient
    from lwt_server.serve import Server

    logging.basicConfig(format="%(message)s")
    logging.getLogger("lwt_server").setLevel(logging.INFO)
    try:
        catalog = Catalog(models or [], data_dir.expanduser())
        folders = [str(model.folder) for model in catalog.models.values()]
        server = Server(catalog, EngineClient(wire.Load(folders, slots, threads)), host, port)
        server.run()
        if server.failure:
            raise server.failure
    except EngineError as error:
        raise SystemExit(f"Error: {error}") from None
