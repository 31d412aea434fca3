"""Keeps the ranks' collectives in step at ZeRO-3, over all of a task's networks.

Ranks that call different modules are refused. Two milder differences are common, and are trained exactly:
a rank that calls no network at all, and ranks whose losses depend on different outputs. For such a
micro-batch all ranks gather every weight, and reduce the gradients after the backward pass.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor

from ds_train.distributed.ranks import Ranks
from ds_train.engine import internals
from ds_train.engine.branches import graph_of
from ds_train.engine.zero3.call_order import END, CallOrder
from ds_train.engine.zero3.gathering import Gathering

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Lockstep:
    def __init__(self, networks: Sequence[Gathering], ranks: Ranks) -> None:
        self.networks, self.ranks = networks, ranks
        self.order = CallOrder(ranks)
        self.numbers = {
            part: number
            for number, part in enumerate(
                part for network in networks for part in (*network.names, *network.weight_names)
            )
        }
        self.inside_whole_blocks = {
            weight for network in networks for block in network.whole for weight in block.parameters()
        }
        self.is_checking = self.holds_all = self.has_told = False
        for network in networks:
            network.before_gather = self._before_gather

    def train(
        self, kind: str, forward: Callable[[], tuple[Tensor, bool]], backward: Callable[[Tensor], Tensor]
    ) -> None:
        """Run both passes of a micro-batch. `backward` returns the factor by which it scaled the loss."""
        with self._forward_pass(kind):
            loss, is_constant = forward()
        if not self.holds_all and (not self._graphs_agree(loss, is_constant) or is_constant):
            self._hold_all()
        zero = 0 * backward(loss)
        for network in self.networks:
            network.release(missing_gradient=zero)

    def evaluate(self, kind: str, forward: Callable[[], Result]) -> Result:
        with self._forward_pass(kind):
            result = forward()
        self.ranks.barrier()  # A rank that has more calls to make is found out here.
        for network in self.networks:
            network.release()
        return result

    @contextmanager
    def _forward_pass(self, kind: str) -> Iterator[None]:
        self.order.begin(kind)
        self.is_checking, self.holds_all = True, False
        for network in self.networks:
            network.in_forward = True
        yield
        self._before_gather(END, True)
        self.is_checking = False
        for network in self.networks:
            network.in_forward = False

    def _before_gather(self, what: str, is_call: bool) -> None:
        if self.is_checking and not self.order.agrees(what, may_differ_from_end=is_call):
            self._hold_all()

    def _graphs_agree(self, loss: Tensor, is_constant: bool) -> bool:
        """Whether the backward pass reaches the same modules and weights on all ranks."""
        if self.ranks.size == 1 and not self.inside_whole_blocks:
            return True
        reached, entered, left = [], set[object](), set[object]()
        for node in graph_of(loss):
            module, is_entry = internals.hooked_module(node)
            (entered if is_entry else left).add(module)
            part = getattr(node, "variable", module)
            if part in self.numbers and part not in self.inside_whole_blocks:
                reached.append(self.numbers[part])
        if len(set(self.ranks.numbers(hash((is_constant, *reached))))) > 1:
            return False
        for network in self.networks:
            for block in network.whole:
                if block in entered and block not in left:  # No gradient reaches its inputs.
                    network.hold_block(block)
        return True

    def _hold_all(self) -> None:
        if self.ranks.size > 1 and not self.has_told:
            log.info(
                "A loss is constant or leaves out an output on some rank. ZeRO-3 gathers all weights for "
                "such a micro-batch. To spare that memory, call the network always, and multiply by zero."
            )
        self.is_checking, self.holds_all, self.has_told = False, True, True
        for network in self.networks:
            network.hold_all()
