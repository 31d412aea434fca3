"""Lets the launchers of a job's nodes ask each other for their status. There is no central server."""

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

TIMEOUT_SECONDS = 3


class NodeStatus(NamedTuple):
    """What a node's launcher tells the other launchers about itself."""

    restarts: int
    """How many times the node has restarted its ranks."""
    exit_status: int | None
    """None until the node's job has ended for good."""
    stopping: bool
    """Whether the node has been asked to stop."""


class StatusExchange:
    """Sends this node's status to whoever connects, and reads nothing from them."""

    def __init__(self, hosts: Sequence[Host], own: int, port: int, status: Callable[[], NodeStatus]) -> None:
        self.hosts, self.first_port, self.status = hosts, port + 1, status
        self.hostfile_hash = zlib.crc32(repr([(host.name.lower(), host.slots) for host in hosts]).encode())
        try:
            self.server = socket.create_server(("", self.first_port + own), backlog=len(hosts) + 128)
        except OSError as error:
            raise UserError(
                f"Port {self.first_port + own} cannot be opened: {error.strerror}. If another job has it, "
                f"give this one another --port, such as {port + len(hosts) + 100}."
            ) from None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            with suppress(OSError), self.server.accept()[0] as caller:
                caller.sendall(json.dumps([self.hostfile_hash, *self.status()]).encode())

    def ask(self, nodes: Sequence[int]) -> dict[int, NodeStatus]:
        """Return the status of each of these nodes that answers."""
        with ThreadPoolExecutor(64) as threads:
            answers = zip(nodes, threads.map(self._ask, nodes), strict=True)
            return {node: status for node, status in answers if status}

    def _ask(self, node: int) -> NodeStatus | None:
        host = self.hosts[node]
        try:
            with socket.create_connection((host.address, self.first_port + node), TIMEOUT_SECONDS) as peer:
                hostfile_hash, restarts, exit_status, stopping = json.loads(peer.recv(256))
        except (OSError, TypeError, ValueError):
            return None
        if hostfile_hash != self.hostfile_hash:
            raise UserError(f"{host.name} was started with another hostfile. Give all nodes the same.")
        return NodeStatus(restarts, exit_status, stopping)
