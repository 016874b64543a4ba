"""`lwt import`. Importing this does not import torch."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lwt_engine.errors import EngineError


def import_model(
    file: Annotated[Path, Argument(help="A safetensors file, with tokenizer.json beside it.")],
    out: Annotated[Path, Argument(help="The model folder to write; new or empty.")],
    wiring: Annotated[
        Path | None, Option(help="A TOML file that states roles, sizes or wiring.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="One key of that file; repeatable."),
    ] = None,
    eos: Annotated[
        str | None, Option(metavar="TOKEN", help="The token that ends a text, or its id.")
    ] = None,
    sft: Annotated[
        bool | None,
        Option("--sft/--base", help="Whether it follows instructions; by default, if named sft."),
    ] = None,
) -> None:
    """Convert an LWT checkpoint with no config, finding its wiring by loss."""
    # Read when torch loads. Threads that spin would take the processor from the kernels' own.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from rich.console import Console
    from rich.progress import track

    from lwt_server.importing.importer import import_file
    from lwt_server.importing.wiring import read_overrides

    console = Console(stderr=True)
    try:
        summary = import_file(
            file,
            out,
            read_overrides(wiring, settings or ()),
            eos,
            sft,
            lambda items, title: track(items, f"{title:18}", console=console),
        )
    except EngineError as error:
        raise SystemExit(f"Error: {error}") from None
    print(summary)
