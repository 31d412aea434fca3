"""One node of a cluster job. After a crash, the nodes that still answer go on together."""

import logging
import os
import signal
import socket
import time
from collections.abc import Iterable, Sequence

import psutil

from ds_train.errors import RunError, UserError, first_few
from ds_train.launch.job import Host, Job
from ds_train.launch.processes import Processes
from ds_train.launch.roll_call import RollCall, State

log = logging.getLogger(__name__)

ASK_EVERY_SECONDS = 1.0
ARRIVAL_SECONDS = 1800
SILENCE_SECONDS = 30
"""After so long without an answer, a running job gives a node up."""
ABSENT_CALLS = 3
"""After so many calls without one, a restart goes on without it."""


class Node:
    def __init__(self, job: Job, hosts: Sequence[Host], own: int) -> None:
        self.job, self.hosts, self.own = job, hosts, own
        self.processes = Processes(job)
        self.status: int | None = None
        self.roll = RollCall(hosts, own, job.port, self._state)
        self.heard: dict[int, float] = {}
        """When each of the nodes that this one watches last answered."""
        self.asked = 0.0
        self.news: int | None = None

    def _state(self) -> State:
        return State(self.processes.restarts, self.status, stopping=self.processes.signal is not None)

    def _ask(self, nodes: Iterable[int]) -> dict[int, State]:
        """A request to stop one node is a request to stop all."""
        states = self.roll.ask([node for node in nodes if node != self.own])
        if not self.processes.signal and any(state.stopping for state in states.values()):
            self.processes.stop(signal.SIGTERM)
        return states

    def run(self) -> int:
        status = 1
        try:
            while self.processes.try_again(status := self._attempt()):
                pass
        except RunError as error:
            status = error.exit_status
            raise
        finally:
            self.status = status
            time.sleep(3 * ASK_EVERY_SECONDS if self.hosts[1:] else 0)  # For the others to hear it.
        return status

    def _attempt(self) -> int:
        present = self._gather()
        if self.processes.signal:
            return 128 + self.processes.signal
        counts = self._counts(present)
        first, leader = sum(counts[node] for node in present if node < self.own), present[0]
        variables = {
            "MASTER_ADDR": self.hosts[leader].address if present[1:] else "127.0.0.1",
            "MASTER_PORT": self.job.port,
            "WORLD_SIZE": sum(counts.values()),
        }
        watched = present[1:] if self.own == leader else [leader]
        if watched and "GLOO_SOCKET_IFNAME" not in os.environ:
            variables |= _interface_towards(self.hosts[watched[0]].address)
        self.heard, self.news = dict.fromkeys(watched, time.monotonic()), None
        return self.processes.run(range(first, first + counts[self.own]), variables, self._verdict)

    def _gather(self) -> list[int]:
        """The nodes of the next attempt, or none if the job is to stop."""
        everyone, start = range(len(self.hosts)), time.monotonic()
        missed, announced = dict.fromkeys(everyone, 0), False
        while (states := self._ask(everyone) | {self.own: self._state()}) and not self.processes.signal:
            missed = {node: 0 if node in states else missed[node] + 1 for node in everyone}
            ready, gone = self._sort(states, missed)
            if not (
                awaited := first_few([self.hosts[node].name for node in everyone if node not in ready + gone])
            ):
                if gone:
                    log.warning("Going on without %s.", first_few([self.hosts[node].name for node in gone]))
                return ready
            if time.monotonic() - start > ARRIVAL_SECONDS:
                raise UserError(
                    f"No answer from {awaited}. Start the same command there, and open its ports."
                )
            if time.monotonic() - start > 10 and not announced:
                announced = True
                log.info("Waiting for %s.", awaited)
            time.sleep(ASK_EVERY_SECONDS)
        return []

    def _sort(self, states: dict[int, State], missed: dict[int, int]) -> tuple[list[int], list[int]]:
        """Who is ready, and who is gone. The first start needs all, and a restart waits for their ranks."""
        ended = [node for node, state in states.items() if state.status is not None]
        if not (restarts := self.processes.restarts):
            if ended:
                raise UserError(
                    f"{self.hosts[ended[0]].name} has given up before the start. Its output says why."
                )
            return sorted(states), []
        for node, state in states.items():
            if state.restarts > restarts:
                raise RunError(f"{self.hosts[node].name} has gone on without this node.")
        ready = sorted(node for node in states if states[node].restarts == restarts and node not in ended)
        return ready, ended + [node for node in missed if missed[node] >= ABSENT_CALLS]

    def _counts(self, present: list[int]) -> dict[int, int]:
        """Ranks for each node. Fewer nodes get as many as the batch divides over."""
        counts = {node: self.hosts[node].slots for node in present}
        if len(present) < len(self.hosts):
            from ds_train.config.load import load_config  # It imports torch.

            micro_batches = load_config(self.job.config, self.job.options, ranks=None).data.micro_batches
            while micro_batches % sum(counts.values()):
                counts[max(reversed(present), key=counts.__getitem__)] -= 1
        return counts

    def _verdict(self) -> int | None:
        """How this attempt has ended on another node. It comes a call late, so that ours can end first."""
        if time.monotonic() - self.asked < ASK_EVERY_SECONDS:
            return None
        verdict, states = self.news, self._ask(self.heard)
        self.asked = time.monotonic()
        for node in list(self.heard) if verdict is None else []:
            name, state = self.hosts[node].name, states.get(node)
            if state is None:
                if self.asked - self.heard[node] > SILENCE_SECONDS:
                    log.warning("%s has not answered for %d seconds.", name, SILENCE_SECONDS)
                    self.news = 1
            elif state.status is not None or state.restarts > self.processes.restarts:
                self.news = 1 if state.status is None else state.status
            else:
                self.heard[node] = self.asked
        return verdict


def find_own_node(hosts: Sequence[Host]) -> int:
    """The host whose address is this machine's."""
    own = [number for number, host in enumerate(hosts) if _is_local(host.address)]
    if len(own) != 1:
        raise UserError(
            f"{len(own)} hosts of the hostfile have an address of this machine. Say which it is with "
            "--node-rank, counting from 0."
        )
    return own[0]


def _is_local(address: str) -> bool:
    try:
        socket.create_server((address, 0)).close()
    except OSError:
        return False
    return True


def _interface_towards(address: str) -> dict[str, str]:
    """Gloo would go by this machine's name, which often resolves to the loopback address."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((address, 9))  # It sends nothing.
        own = route.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
