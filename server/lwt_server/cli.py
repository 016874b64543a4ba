"""The `lwt` command. Each command imports what it needs, so that `--help` answers at once."""

import contextlib
import logging
import subprocess
import sys
from collections.abc import Iterator
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lwt_engine.errors import EngineError
from lwt_server.errors import ApiError, StartError, describe_exit
from lwt_server.flags.values import trim_variables
from lwt_server.importing import commands
from lwt_server.options import DEFAULT_DATA_DIR, DataDir, DeviceChoice, Options
from lwt_server.store import commands as store_commands

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """An OpenAI-compatible server for recurrent language models."""
    trim_variables()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lwt_server").setLevel(logging.INFO)


@contextlib.contextmanager
def _errors_in_a_line() -> Iterator[None]:
    try:
        yield
    except (EngineError, StartError, ApiError) as error:
        raise SystemExit(f"Error: {error}") from None


@app.command()
def serve(**flags: Any) -> None:
    """Serve models over HTTP."""
    with _errors_in_a_line():
        options = Options(**flags)
        from lwt_server.serve import run

        run(options)


serve.__signature__ = signature(Options)  # type: ignore[attr-defined]


@app.command()
def chat(
    session: Annotated[
        str | None, Argument(help="The id of a session to resume; by default, a new one.")
    ] = None,
    url: Annotated[str, Option(envvar="LWT_URL", help="The server.")] = "http://localhost:8000",
    api_key: Annotated[str, Option(envvar="LWT_API_KEY", help="If the server has keys.")] = "",
    model: Annotated[str | None, Option(help="For new sessions; by default, the first.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=2)] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="For each reply; by default, the server's.")
    ] = None,
) -> None:
    """Chat with a running server."""
    from lwt_client.terminal import run

    run(url, api_key, session, model, temperature=temperature, max_tokens=max_tokens)


app.command("import")(commands.import_model)

store = typer.Typer(no_args_is_help=True, help="List, hand over, delete or back up stored data.")
store.command("owners")(_errors_in_a_line()(store_commands.list_owners))
store.command("transfer")(_errors_in_a_line()(store_commands.transfer))
store.command("delete")(_errors_in_a_line()(store_commands.delete))
store.command("backup")(_errors_in_a_line()(store_commands.backup))
app.add_typer(store, name="store")


@app.command()
def inspect(
    source: Annotated[
        str, Argument(metavar="MODEL", help="Any safetensors file; with --text, a model to run.")
    ],
    text: Annotated[str | None, Option(help="A text to read, or - for standard input.")] = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    device: DeviceChoice = "auto",
) -> None:
    """List a file's tensors and their guessed roles or, with --text, each bank's half-life."""
    with _errors_in_a_line():
        if text is None:
            from lwt_server.importing.report import list_tensors

            if not Path(source).is_file():
                raise SystemExit(f"Error: {source} is not a file. To run a model, add --text.")
            print(list_tensors(Path(source)))
        else:
            import asyncio
            import os

            from lwt_server.pipeline.trace_summary import print_summary, trace_text

            data = sys.stdin.buffer.read() if text == "-" else os.fsencode(text)
            try:
                text = data.decode("utf-8-sig").replace("\r\n", "\n")
            except UnicodeDecodeError:
                raise SystemExit("Error: The text is not UTF-8.") from None
            print_summary(asyncio.run(trace_text(source, text, data_dir, device)))


@app.command()
def doctor(
    model: Annotated[
        str | None, Argument(help="A model, as for serve; by default, an untrained LWT-80M.")
    ] = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    device: DeviceChoice = "auto",
) -> None:
    """Check this machine and its kernels, judge the model on English text, and time it."""
    from lwt_server.catalog.locate import locate
    from lwt_server.engine_link.process import engine_environment

    with _errors_in_a_line():
        folder = [locate(model, data_dir)[0].folder] if model else []
    command = [sys.executable, "-P", "-m", "lwt_server.importing.doctor", "--device", device]
    status = subprocess.call([*command, *folder], env=engine_environment())
    if status < 0:
        raise SystemExit(f"FAULT: the check after the last line {describe_exit(status)}.")
    raise SystemExit(status)
