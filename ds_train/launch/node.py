"""Launches one node of a multi-node job. After a crash, the nodes that still answer restart together."""

import logging
import os
import signal
import time
from collections.abc import Iterable, Iterator, Sequence

from ds_train.errors import RunError, UserError, first_few
from ds_train.launch.addresses import interface_towards
from ds_train.launch.job import Host, Job
from ds_train.launch.processes import LocalRanks
from ds_train.launch.status import NodeStatus, StatusExchange

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
ARRIVAL_SECONDS = 1800
"""How long a node waits for the others to start."""
SILENCE_SECONDS = 30
"""A running job gives up a node that has not answered for this long."""
MISSED_POLLS = 3
"""A restart leaves out a node that has not answered this many polls in a row."""


class Node:
    """The launcher of one node. Nodes are numbered by their place in the hostfile, and this node is `own`."""

    def __init__(self, job: Job, hosts: Sequence[Host], own: int) -> None:
        self.job, self.hosts, self.own = job, hosts, own
        self.ranks = LocalRanks(job)
        self.exit_status: int | None = None
        self.exchange = StatusExchange(hosts, own, job.port, self._status)

    def run(self) -> int:
        """Run the job with its restarts, and return its exit status."""
        status = 1
        try:
            status = self.ranks.with_restarts(self._attempt)
        except RunError as error:
            status = error.exit_status
            raise
        finally:
            self.exit_status = status
            time.sleep(3 * POLL_SECONDS if self.hosts[1:] else 0)  # The other nodes must see the status.
        return status

    def _status(self) -> NodeStatus:
        return NodeStatus(self.ranks.restarts, self.exit_status, stopping=self.ranks.signal is not None)

    def _poll(self, nodes: Iterable[int]) -> dict[int, NodeStatus]:
        """Ask the other nodes for their status. If one of them is stopping, this one stops too."""
        statuses = self.exchange.ask([node for node in nodes if node != self.own])
        if not self.ranks.signal and any(status.stopping for status in statuses.values()):
            self.ranks.stop(signal.SIGTERM)
        return statuses

    def _attempt(self) -> int:
        """Start this node's ranks once, and return the status with which they end."""
        present = self._wait_for_nodes()
        if self.ranks.signal:
            return 128 + self.ranks.signal  # This is a shell's status for an end by a signal.
        counts = self._rank_counts(present)
        first_rank, leader = sum(counts[node] for node in present if node < self.own), present[0]
        variables = {
            "MASTER_ADDR": self.hosts[leader].address if present[1:] else "127.0.0.1",
            "MASTER_PORT": str(self.job.port),
            "WORLD_SIZE": str(sum(counts.values())),
        }
        # The leader watches all nodes, and each other node only the leader.
        watched = present[1:] if self.own == leader else [leader]
        # Gloo, torch's backend for CPUs, would go by this machine's name, which often resolves to the
        # loopback address.
        if watched and (interface := interface_towards(self.hosts[watched[0]].address)):
            variables["GLOO_SOCKET_IFNAME"] = os.getenv("GLOO_SOCKET_IFNAME", interface)
        own_ranks = range(first_rank, first_rank + counts[self.own])
        return self.ranks.run(own_ranks, variables, self._watch(watched))

    def _wait_for_nodes(self) -> list[int]:
        """Return the nodes that take part in the next attempt, or none if the job is asked to stop."""
        nodes, start = range(len(self.hosts)), time.monotonic()
        missed, announced = dict.fromkeys(nodes, 0), False
        while True:
            statuses = self._poll(nodes) | {self.own: self._status()}
            if self.ranks.signal:
                return []
            missed = {node: 0 if node in statuses else missed[node] + 1 for node in nodes}
            ready, lost = self._ready_and_lost(statuses, missed)
            awaited = first_few([self.hosts[node].name for node in nodes if node not in ready + lost])
            if not awaited:
                if lost:
                    log.warning("Going on without %s.", first_few([self.hosts[node].name for node in lost]))
                return ready
            if time.monotonic() - start > ARRIVAL_SECONDS:
                raise UserError(
                    f"No answer from {awaited}. Start the same command there, and open its ports."
                )
            if time.monotonic() - start > 10 and not announced:
                announced = True
                log.info("Waiting for %s.", awaited)
            time.sleep(POLL_SECONDS)

    def _ready_and_lost(
        self, statuses: dict[int, NodeStatus], missed: dict[int, int]
    ) -> tuple[list[int], list[int]]:
        """Return the nodes that can start now, and those not to wait for. The first start needs them all."""
        ended = [node for node, status in statuses.items() if status.exit_status is not None]
        if not (restarts := self.ranks.restarts):
            if ended:
                name = self.hosts[ended[0]].name
                raise UserError(f"{name} has given up before the start. Its output says why.")
            return sorted(statuses), []
        for node, status in statuses.items():
            if status.restarts > restarts:
                raise RunError(f"{self.hosts[node].name} has gone on without this node.")
        ready = sorted(node for node in statuses if statuses[node].restarts == restarts and node not in ended)
        return ready, ended + [node for node in missed if missed[node] >= MISSED_POLLS]

    def _rank_counts(self, present: list[int]) -> dict[int, int]:
        """Return each node's number of ranks. If a node is lost, their sum is cut to divide the batch."""
        counts = {node: self.hosts[node].slots for node in present}
        if len(present) < len(self.hosts):
            from ds_train.config.load import load_config  # It imports torch, which a launcher seldom needs.

            config = load_config(self.job.config, self.job.options, ranks=None)
            # If no count works, all ranks start, and say why they cannot run.
            usable = next(filter(config.can_run_on, range(sum(counts.values()), 0, -1)), None)
            while usable and sum(counts.values()) > usable:
                counts[max(reversed(present), key=counts.__getitem__)] -= 1
        return counts

    def _watch(self, nodes: list[int]) -> Iterator[int | None]:
        """Yield None while the attempt runs on all these nodes, and then the status with which it ended.

        That status comes one poll late, so that this node's own ranks can report their error first.
        """
        last_heard, ending = dict.fromkeys(nodes, time.monotonic()), None
        while True:
            statuses, now, reported = self._poll(nodes), time.monotonic(), ending
            for node in nodes if ending is None else []:
                if (status := statuses.get(node)) is None:
                    if now - last_heard[node] > SILENCE_SECONDS:
                        log.warning(
                            "%s has not answered for %d seconds.", self.hosts[node].name, SILENCE_SECONDS
                        )
                        ending = 1
                elif status.exit_status is not None or status.restarts > self.ranks.restarts:
                    ending = 1 if status.exit_status is None else status.exit_status
                else:
                    last_heard[node] = now
            yield reported
            while time.monotonic() - now < POLL_SECONDS:
                yield None
