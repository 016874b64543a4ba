"""Keeps Ray from reaching further than it is asked to.

Ray has no setting for either change, so each replaces a private name. The cluster tests check both.
"""

from typing import Any

from ray._private.node import Node
from ray.serve._private import replica


def keep_replica_port_on_loopback() -> None:
    """Each replica opens a gRPC port on every address, for a transport that we do not use."""
    add_port = replica.add_port_to_grpc_server

    def on_loopback(server: Any, _address: str) -> Any:
        return add_port(server, "127.0.0.1:0")

    replica.add_port_to_grpc_server = on_loopback


def leave_out_usage_process() -> None:
    """Even with reporting and the dashboard off, it would probe the clouds' metadata addresses."""
    Node.start_api_server = lambda *_, **__: None
