"""Frames between the server and the engine's process: a length, then MessagePack."""

import struct

import msgspec
from msgspec import Struct

from lwt_engine.messages import Request, Update

LENGTH = struct.Struct("<I")


class Load(Struct, tag=True):
    """The first command. Models are then known by their place in `folders`."""

    folders: list[str]
    slots: int
    threads: int | None


class Submit(Struct, tag=True):
    model: int
    requests: list[Request]


class Abort(Struct, tag=True):
    ids: list[int]


class Loaded(Struct, tag=True):
    device: str


class LoadFailed(Struct, tag=True):
    message: str


class Stepped(Struct, tag=True):
    """All streams' updates from one step, and the load that remains."""

    updates: list[Update]
    running: int
    waiting: int


Command = Load | Submit | Abort
Report = Loaded | LoadFailed | Stepped

decode_command = msgspec.msgpack.Decoder[Command](Command).decode
decode_report = msgspec.msgpack.Decoder[Report](Report).decode


def frame(message: Command | Report) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
