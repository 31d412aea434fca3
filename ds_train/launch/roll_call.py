"""How the launchers of a job's nodes hear of each other. None is special, so any may die."""

import json
import socket
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from ds_train.errors import UserError
from ds_train.launch.job import Host

ANSWER_SECONDS = 3


class State(NamedTuple):
    restarts: int
    status: int | None
    """Once its job has ended for good."""
    stopping: bool


class RollCall:
    """Tells its state to whoever connects, and reads nothing from them."""

    def __init__(self, hosts: Sequence[Host], own: int, port: int, state: Callable[[], State]) -> None:
        self.hosts, self.first_port = hosts, port + 1
        self.state = state
        self.mark = zlib.crc32(repr([(host.name.lower(), host.slots) for host in hosts]).encode())
        try:
            self.server = socket.create_server(("", self.first_port + own), backlog=len(hosts) + 128)
        except OSError as error:
            raise UserError(
                f"Port {self.first_port + own} cannot be opened: {error.strerror}. If another job has it, "
                f"give this one another --port, such as {port + len(hosts) + 100}."
            ) from None
        threading.Thread(target=self._answer, daemon=True).start()

    def _answer(self) -> None:
        while True:
            with suppress(OSError), self.server.accept()[0] as caller:
                caller.sendall(json.dumps([self.mark, *self.state()]).encode())

    def ask(self, nodes: Sequence[int]) -> dict[int, State]:
        """Those that answer."""
        with ThreadPoolExecutor(64) as threads:
            return {
                node: state for node, state in zip(nodes, threads.map(self._ask, nodes), strict=True) if state
            }

    def _ask(self, node: int) -> State | None:
        host = self.hosts[node]
        try:
            with socket.create_connection((host.address, self.first_port + node), ANSWER_SECONDS) as line:
                mark, restarts, status, stopping = json.loads(line.recv(256))
        except (OSError, TypeError, ValueError):
            return None
        if mark != self.mark:
            raise UserError(f"{host.name} was started with another hostfile. Give all nodes the same.")
        return State(restarts, status, stopping)
