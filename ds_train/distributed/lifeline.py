"""Notices a rank that was killed, for example for lack of memory, and so could not report its failure.

Neither the store nor NCCL says so, and not every launcher ends the other ranks. So each rank keeps an idle
connection to rank 0, which its kernel closes when the process dies.
"""

import os
import select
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
        self.received: dict[socket.socket, bytes] = {}

    def check(self, _store: dist.Store) -> None:
        """Raise `RunError` if a rank's connection has closed without a goodbye."""
        while ready := select.select([self.server, *self.received], [], [], 0)[0]:
            for line in ready:
                if line is self.server:
                    self.received[self.server.accept()[0]] = b""
                elif data := line.recv(64):
                    self.received[line] += data
                elif (rank := self.received.pop(line).strip()).isdigit():
                    raise RunError(f"Rank {rank.decode()} was killed, perhaps for lack of memory.")
