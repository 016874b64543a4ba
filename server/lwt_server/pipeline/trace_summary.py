"""`lwt inspect MODEL --text`: a trace's summary, with no server."""

import asyncio
import logging
from pathlib import Path
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table

from lwt_engine.shared.settings import Device
from lwt_server.catalog.catalog import Catalog
from lwt_server.engine_link.client import EngineClient
from lwt_server.options import Options
from lwt_server.pipeline.trace import TraceRun, tokens_to_trace
from lwt_server.schema.replies import Trace

# More banks than fit across a terminal are listed down it, without their layers.
_MAX_COLUMNS = 8


async def trace_text(source: str, text: str, data_dir: Path, device: Device) -> Trace:
    model = Catalog([source], data_dir).find(None)
    tokens = tokens_to_trace(text, model)
    options = Options(device=device, graphs=False, slots=1, cache_memory=0, cache_gpu=0)
    # Why there is no GPU is beside the point here.
    logging.getLogger("lwt_server").setLevel(logging.WARNING)
    engine = EngineClient.of([model], options)
    supervisor = await engine.started()
    try:
        return (await TraceRun.of(tokens, model, engine)).report()
    finally:
        supervisor.cancel()
        await asyncio.wait([supervisor])


def print_summary(trace: Trace) -> None:
    scores = [token["logprob"] for token in trace["tokens"] if token["logprob"] is not None]
    surprise = f", {-fmean(scores):.2f} nats a token" if scores else ""
    print(f"{trace['model']}: {len(trace['tokens'])} tokens{surprise}")
    if "experts" in trace["lacks"]:
        print("This model has no experts.")
    if "gates" in trace["lacks"]:
        print("This model has no gates, so nothing in its memory decays.")
        return
    overall, gated_layers = trace["half_lives"], trace["gated_layers"]
    if gated_layers != list(range(len(gated_layers))):
        print(f"Layers with gates: {', '.join(map(str, gated_layers))}.")
    print("Half-lives in tokens:")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    rows: list[tuple[object, list[float]]]
    if len(overall) <= _MAX_COLUMNS:
        headers = ["Layer", *(f"Bank {bank}" for bank in range(len(overall)))]
        rows = [*zip(gated_layers, trace["layer_half_lives"], strict=True), ("All", overall)]
    else:
        headers = ["Bank", "All layers", "Shortest", "Longest"]
        banks = zip(overall, zip(*trace["layer_half_lives"], strict=True), strict=True)
        rows = [*enumerate([mean, min(layers), max(layers)] for mean, layers in banks)]
    for header in headers:
        table.add_column(header, justify="right")
    for name, values in rows:
        table.add_row(str(name), *(f"{value:,.1f}" for value in values))
    Console().print(table)
