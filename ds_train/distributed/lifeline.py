"""Notices a rank that was killed, for example for lack of memory, and so could not report its failure.

Neither the store nor NCCL says so, and not every launcher ends the other ranks. So each rank keeps an idle
connection to rank 0, which its kernel closes when the process dies.
"""

import os
import selectors
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch.distributed as dist

from ds_train.distributed.failure import also_watch
from ds_train.errors import RunError

PORT = "ds_train/lifeline_port"
"""The store's key for the port at which rank 0 listens."""
CONNECT_SECONDS = 5


@contextmanager
def lifelines(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    """Make a rank's death end the job. Enter this inside `end_together`, on all ranks.

    A rank says goodbye when it leaves the block, even by an error, which it then reports by itself.
    """
    with ExitStack() as sockets:
        if rank:
            # If a firewall is in the way, `train.hang_timeout` still ends the job.
            with suppress(OSError):
                address = os.environ["MASTER_ADDR"], int(store.get(PORT))
                line = sockets.enter_context(socket.create_connection(address, CONNECT_SECONDS))
                line.sendall(f"{rank}\n".encode())
                sockets.callback(_say_goodbye, line)
        elif size > 1:
            listener = _Listener(size)
            store.set(PORT, str(listener.server.getsockname()[1]))
            also_watch(listener.check)
        yield


def _say_goodbye(line: socket.socket) -> None:
    with suppress(OSError):
        line.sendall(b"goodbye")


class _Listener:
    """Rank 0's ends of the connections, which the watcher thread polls."""

    def __init__(self, size: int) -> None:
        has_ipv6 = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        self.server = socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=has_ipv6)
        self.lines = selectors.DefaultSelector()
        """The server, and each rank's connection with the bytes that have come through it."""
        self.lines.register(self.server, selectors.EVENT_READ)

    def check(self, _store: dist.Store) -> None:
        """Raise `RunError` if a rank's connection has closed without a goodbye."""
        while ready := self.lines.select(timeout=0):
            for key, _ in ready:
                line, received = key.fileobj, key.data
                assert isinstance(line, socket.socket)
                if line is self.server:
                    with suppress(ConnectionError):
                        self.lines.register(line.accept()[0], selectors.EVENT_READ, bytearray())
                elif data := _receive(line):
                    received += data
                else:
                    self.lines.unregister(line)
                    line.close()
                    if (rank := received.strip()).isdigit():
                        raise RunError(f"Rank {rank.decode()} was killed, perhaps for lack of memory.")


def _receive(line: socket.socket) -> bytes:
    """Return what has arrived, which is nothing if the connection was closed or reset."""
    try:
        return line.recv(64)
    except OSError:
        return b""
