"""Sends the server each step's results, and a heartbeat for as long as no step hangs."""

import contextlib
import socket
import threading
import time

from lwt_engine.shared import wire


class Reports:
    def __init__(self, connection: socket.socket, max_step_seconds: float) -> None:
        self._connection, self._max_step_seconds = connection, max_step_seconds
        self._sending = threading.Lock()
        self.busy_since: float | None = None
        """None while the step loop waits for a command."""
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, report: wire.Report) -> None:
        frame = wire.frame(report)
        with self._sending:
            self._connection.sendall(frame)

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(wire.HEARTBEAT_SECONDS)
                since = self.busy_since
                if since is None or time.monotonic() - since < self._max_step_seconds:
                    self.send(wire.Heartbeat())
