"""The flags of `lwt serve`. Importing this imports little, so that `--help` answers at once."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lwt_engine.shared.settings import MAX_SLOTS, Device, WeightFormat
from lwt_server.flags import values
from lwt_server.flags.keys import Key, KeyFile, all_keys, check_plain_keys, read_key_file

CACHE_GPU, CACHE_MEMORY, CACHE_DISK = 512 << 20, 1 << 30, 8 << 30
RESPONSE_DISK = 4 << 30
DEFAULT_CHAT_MAX_TOKENS = 16_384
DEFAULT_DATA_DIR = Path("~/.local/share/lwt")
DataDir = Annotated[
    Path,
    Option(
        envvar="LWT_DATA_DIR",
        parser=values.folder,
        metavar="PATH",
        help="Holds the sessions, and models/ to look names up in.",
    ),
]
DeviceChoice = Annotated[
    Device, Option(envvar="LWT_DEVICE", help="auto takes a GPU if there is one; gpu demands it.")
]
PlainKeys = Annotated[
    list[str] | None,
    Option(envvar="LWT_API_KEYS", help="A key that callers may present; repeatable."),
]
NamedKeys = Annotated[
    KeyFile | None,
    Option(
        envvar="LWT_API_KEYS_FILE",
        parser=read_key_file,
        metavar="PATH",
        help="A TOML file of owners' names and their keys, such as ann = ['KEY', 'OTHER-KEY'].",
    ),
]
StoreUrl = Annotated[
    str | None,
    Option(
        envvar="LWT_STORE",
        metavar="URL",
        help="A postgresql:// database for the sessions, in place of SQLite.",
    ),
]


def _size_option(variable: str, meaning: str, default: int) -> Any:
    shown = f"{default / 2**30:g}GiB"
    return Option(
        envvar=variable, parser=values.byte_size, metavar="SIZE", show_default=shown, help=meaning
    )


def _number_option(
    variable: str, meaning: str, minimum: int = 1, maximum: int = sys.maxsize
) -> Any:
    def parse(text: str) -> int:
        return values.whole_number(text, minimum, maximum)

    return Option(envvar=variable, parser=parse, metavar="NUMBER", help=meaning)


def _template_in(path: str) -> str:
    """Read here, since a replica may be on another machine."""
    try:
        source = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"{path} cannot be read as UTF-8 text: {error}") from None
    if not source.strip():
        raise typer.BadParameter(f"{path} is empty.")
    return source


@dataclass(frozen=True)
class Options:
    models: Annotated[
        list[str] | None,
        Argument(
            envvar="LWT_MODELS",
            metavar="MODEL",
            help="Folders, files, names or Hugging Face ids. The first is the default.",
            show_default="lwt-nano",
        ),
    ] = None
    served_model_name: Annotated[
        str | None,
        Option(
            envvar="LWT_SERVED_MODEL_NAME", metavar="NAME", help="What to call the first model."
        ),
    ] = None
    chat_template: Annotated[
        str | None,
        Option(
            envvar="LWT_CHAT_TEMPLATE",
            parser=_template_in,
            metavar="PATH",
            help="A Jinja file, in place of the first model's own chat template.",
        ),
    ] = field(default=None, repr=False)
    max_tokens: Annotated[
        int,
        _number_option(
            "LWT_MAX_TOKENS",
            "The limit of a reply under a chat template, if its request states none.",
        ),
    ] = DEFAULT_CHAT_MAX_TOKENS
    host: Annotated[str, Option(envvar="LWT_HOST", help="Address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, _number_option("LWT_PORT", "Port; 0 takes a free one.", minimum=0, maximum=65535)
    ] = 8000
    allow_host: Annotated[
        list[str] | None,
        Option(envvar="LWT_ALLOW_HOST", help="A name to answer to, beside localhost; repeatable."),
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        Option(envvar="LWT_ALLOW_ORIGIN", help="A site whose pages may call (CORS); repeatable."),
    ] = None
    api_key: PlainKeys = field(default=None, repr=False)
    api_keys_file: NamedKeys = None
    allow_unauthenticated: Annotated[
        bool,
        Option(
            "--allow-unauthenticated",
            envvar="LWT_ALLOW_UNAUTHENTICATED",
            help="Listen beyond loopback with no key.",
        ),
    ] = False
    drain_seconds: Annotated[
        float,
        Option(
            envvar="LWT_DRAIN_SECONDS",
            parser=values.seconds,
            metavar="SECONDS",
            help="How long SIGTERM lets requests finish.",
        ),
    ] = 30
    data_dir: DataDir = DEFAULT_DATA_DIR
    device: DeviceChoice = "auto"
    weights: Annotated[
        WeightFormat,
        Option(envvar="LWT_WEIGHTS", help="int8 is faster and smaller, and less exact."),
    ] = "float16"
    graphs: Annotated[bool, Option(envvar="LWT_GRAPHS", help="Replay a GPU's steps as graphs.")] = (
        True
    )
    pool_memory: Annotated[
        int | None,
        Option(
            envvar="LWT_POOL_MEMORY",
            parser=values.byte_size,
            metavar="SIZE",
            help="Memory for running sequences, and for attention's keys and values.",
            show_default="2GiB, or what fits the model's window",
        ),
    ] = None
    cache_gpu: Annotated[
        int, _size_option("LWT_CACHE_GPU", "GPU memory for snapshots.", CACHE_GPU)
    ] = CACHE_GPU
    cache_memory: Annotated[
        int, _size_option("LWT_CACHE_MEMORY", "Memory for snapshots.", CACHE_MEMORY)
    ] = CACHE_MEMORY
    cache_disk: Annotated[
        int, _size_option("LWT_CACHE_DISK", "Disk for sessions' snapshots.", CACHE_DISK)
    ] = CACHE_DISK
    response_disk: Annotated[
        int, _size_option("LWT_RESPONSE_DISK", "Disk for stored responses' text.", RESPONSE_DISK)
    ] = RESPONSE_DISK
    slots: Annotated[
        int | None,
        _number_option(
            "LWT_SLOTS",
            "Sequences that each model runs at once; by default, all that fit the pool.",
            maximum=MAX_SLOTS,
        ),
    ] = None
    threads: Annotated[
        int | None,
        _number_option("LWT_THREADS", "Threads of the CPU kernels; by default, one a core."),
    ] = None
    store: StoreUrl = field(default=None, repr=False)
    replicas: Annotated[
        int | None, _number_option("LWT_REPLICAS", "Engines to run on Ray Serve, one GPU each.")
    ] = None
    ray_address: Annotated[
        str | None,
        Option(
            envvar="RAY_ADDRESS",
            help="An existing cluster for --replicas, such as auto; by default, a local one.",
        ),
    ] = None

    def __post_init__(self) -> None:
        check_plain_keys(self.api_key or ())
        values.check_hosts(self.allow_host or ())
        values.check_origins(self.allow_origin or ())
        values.check_models(self.models or (), self.data_dir)

    @cached_property
    def keys(self) -> list[Key]:
        return all_keys(self.api_key, self.api_keys_file)

    @classmethod
    def parse(cls, arguments: list[str]) -> "Options":
        """As `lwt serve` reads them, its variables included."""
        values.trim_variables()
        parser = typer.Typer(add_completion=False)
        parser.command("serve")(cls)
        options: Options = parser(arguments, standalone_mode=False)
        return options
