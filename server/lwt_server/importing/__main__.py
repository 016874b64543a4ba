"""`lwt import` on its own, for a process that must not import torch itself."""

import typer

from lwt_server.importing.commands import import_model

if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(import_model)
    app()
