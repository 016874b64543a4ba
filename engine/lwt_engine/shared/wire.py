"""Frames between the server and the engine's process: a length, then MessagePack."""

import socket
import struct

import msgspec
from msgspec import Struct

from lwt_engine.messages import Request, Update
from lwt_engine.shared.settings import NO_SNAPSHOTS, Budgets, ComputePath, Device, WeightFormat

LENGTH = struct.Struct("<I")
MISSING = 2**32 - 1
"""In place of the length of a `Fetch`'s answer."""
HEARTBEAT_SECONDS = 1


class ModelToLoad(Struct):
    folder: str
    end_tokens: list[int]
    num_token_ids: int | None = None
    """Its tokenizer's."""


class Load(Struct, tag=True):
    """The first command. Models are then known by their place in `models`."""

    models: list[ModelToLoad]
    device: Device
    pool_bytes: int | None
    slots: int | None
    threads: int | None
    cache: Budgets = NO_SNAPSHOTS
    weight_format: WeightFormat = "float16"
    compute_path: ComputePath = "cpu"
    """With `device` "auto", a machine that has no GPU takes the CPU whatever this is."""


class Submit(Struct, tag=True):
    model: int
    requests: list[Request]
    traced: bool = False


class Fill(Struct, tag=True):
    """The next pages of a request that `wants_pages`."""

    model: int
    id: int
    data: memoryview


class Abort(Struct, tag=True):
    ids: list[int]


class Pin(Struct, tag=True):
    """The snapshots that a referrer's next turn starts from."""

    referrer: str
    names: list[bytes]


class Forget(Struct, tag=True):
    """Drop the snapshots that only this referrer refers to."""

    referrer: str


class Fetch(Struct, tag=True):
    """Sent on a socket of its own. The answer is a frame of a snapshot's bytes."""

    model: int
    name: bytes
    pages: tuple[int, int] | None = None
    """The first and how many. Without them, the snapshot's state."""


class Loaded(Struct, tag=True):
    device: str
    compute_path: ComputePath
    slots: list[int]
    max_contexts: list[int | None]
    fingerprints: list[str]
    """Of each model's weights, wiring and precision."""
    no_gpu: str | None
    """Why "auto" found none."""

    @property
    def summary(self) -> str:
        device = (
            self.device
            if self.compute_path == "cpu"
            else f"{self.device}, {self.compute_path} path"
        )
        return f"{device}, {' + '.join(map(str, self.slots))} slots"


class LoadFailed(Struct, tag=True):
    """No other path would help."""

    message: str


class Advice(Struct, tag=True):
    """A host's known faults, sent before the first launch because they may crash it."""

    remedies: list[str]


class PathFailed(Struct, tag=True):
    reason: str


class Heartbeat(Struct, tag=True):
    """The engine is idle, or in a step that has not hung."""


class Stepped(Struct, tag=True):
    """All streams' updates from a step or a few, and the load that remains."""

    updates: list[Update]
    running: int
    waiting: int
    cached: Budgets
    batch_sizes: list[int]


Command = Load | Submit | Fill | Abort | Pin | Forget | Fetch
Report = Advice | Heartbeat | Loaded | LoadFailed | PathFailed | Stepped

decode_command = msgspec.msgpack.Decoder[Command](Command).decode
decode_report = msgspec.msgpack.Decoder[Report](Report).decode


def frame(message: Command | Report) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def receive(connection: socket.socket) -> bytearray:
    """Wait for a frame, and return its body."""
    (length,) = LENGTH.unpack(_read(connection, LENGTH.size))
    return _read(connection, length)


def receive_fetched(connection: socket.socket) -> bytearray | None:
    (length,) = LENGTH.unpack(_read(connection, LENGTH.size))
    return None if length == MISSING else _read(connection, length)


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    unfilled = memoryview(data)
    while unfilled:
        if not (count := connection.recv_into(unfilled, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        unfilled = unfilled[count:]
    return data
