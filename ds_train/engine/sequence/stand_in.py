"""Gives the shapes and the memory of sequence parallelism in one process, for tensors without values."""

from torch import Tensor

from ds_train.distributed.ranks import Group, Ranks
from ds_train.engine.sequence.degrees import shares
from ds_train.engine.sequence.exchange import Exchange


class StandInExchange(Exchange):
    """The exchange of a group's first rank, which has the most tokens, when the others do not exist."""

    @classmethod
    def of_degree(cls, degree: int) -> "StandInExchange":
        """Return an exchange that needs no process group."""
        return cls(Group(Ranks(size=degree), degree), None)

    def token_counts(self, call: str, tensors: list[Tensor], dim: int) -> list[list[int]]:
        """Infer the other ranks' numbers of tokens from what has been split."""
        return [self._likely_counts(tensor.shape[dim]) for tensor in tensors]

    def _likely_counts(self, own: int) -> list[int]:
        """Explain `own` tokens as one split tensor, or else as a concatenated or a flattened one."""
        singles = [shares(length, self.group.size) for length in reversed(self.split_lengths) if length]
        flattened = [[size * (own // sizes[0]) for size in sizes] for sizes in singles]
        candidates = *singles, *self.concatenations(), *flattened
        return next((sizes for sizes in candidates if sizes[0] == own), [own] * self.group.size)

    def _generator_states(self) -> object:
        """Return nothing to compare, since a simulation draws the values that it makes up."""
        return None

    def _transfer(
        self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> None:
        if self.process_group is not None:  # A simulated cluster counts its collectives.
            super()._transfer(received, sent, received_sizes, sent_sizes)
        received.zero_()
