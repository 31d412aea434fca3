"""Moves tokens and attention heads between the ranks that share a micro-batch (Ulysses).

Outside attention, a rank has all heads of its own tokens. Inside, it has all tokens of its own heads.

Each backward pass here is the exact adjoint of its forward pass. So the ranks' gradients add up to that of
the sum of their losses. Those losses are equal, and DeepSpeed's mean over all ranks therefore gives the true
gradient. In particular `join` sums the gradients of all ranks. Its own slice times the degree would be the
same only if the joined tokens were never split again.

A rank cannot tell the others' numbers of tokens from its own. The hosts exchange those, and never wait for a
GPU to do so.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention  # `parallelise` replaces the module's attribute.

from ds_train import sequence
from ds_train.distributed.ranks import Group
from ds_train.engine.sequence.degrees import shares
from ds_train.errors import UserError

Result = TypeVar("Result")
HEADS, TOKENS = -3, -2
"""Their dimensions in the queries, keys and values of attention."""


class Cut(NamedTuple):
    """A dimension of a tensor, and how much of it each rank of the group has."""

    dim: int
    sizes: Sequence[int]


class Exchange:
    """The backend of `ds_train.sequence` on one rank. All ranks of its group must make the same calls."""

    def __init__(self, group: Group, process_group: dist.ProcessGroup | None) -> None:
        self.group, self.process_group = group, process_group
        self.split_lengths: dict[int, None] = {}
        """An ordered set of the numbers of tokens that this micro-batch has split."""
        self.in_forward = False
        """Whether the task's code is running, as opposed to the loop's backward pass."""
        self.is_split = False
        """Whether the task has called `split` since it last called `join`."""
        self.random_state: object = None
        """The state of the generators when the tokens were split, or after the latest `draw`."""

    @classmethod
    def connect(cls, group: Group) -> "Exchange":
        """Create the groups' process groups, and return this rank's exchange. All ranks must call this."""
        return cls(group, dist.new_subgroups(group.size)[0] if group.size > 1 else None)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Split tokens inside this block, which holds both passes of one micro-batch."""
        if self.group.size == 1:
            yield
            return
        self.split_lengths, self.is_split, self.random_state = {}, False, None
        with sequence.installed(self):
            yield

    def forward(self, work: Callable[[], Result]) -> Result:
        """Return `work()`, a task's forward pass, and refuse it if its result would depend on the degree."""
        self.in_forward = True
        try:
            result = work()
        finally:
            self.in_forward = False
        if self.is_split:
            raise UserError(
                "The task splits tokens and does not join them again, so each rank would get another result. "
                "Call ds_train.sequence.join on the network's output, and compute the loss from all tokens."
            )
        return result

    @torch.compiler.disable
    def split(self, x: Tensor, dim: int) -> Tensor:
        """Return a copy of this rank's tokens. A view would keep the memory of all tokens."""
        if self.in_forward and not self.is_split:
            self.is_split, self.random_state = True, self._generator_states()
        self.split_lengths[x.shape[dim]] = None
        sizes, place = shares(x.shape[dim], self.group.size), self.group.place
        return x.narrow(dim, sum(sizes[:place]), sizes[place]).clone(memory_format=torch.contiguous_format)

    @torch.compiler.disable
    def join(self, x: Tensor, dim: int) -> Tensor:
        """Return the tokens of all ranks, by sending each of them a copy of this rank's."""
        if self.in_forward:
            self._check_nothing_drawn()
            self.is_split = False
        dim, degree = dim % x.ndim, self.group.size
        [sizes] = self.token_counts("join", [x], dim)
        self._check_order(sizes, "sequence.join")
        copies = x.expand(degree, *x.shape)
        return _AllToAll.apply(self, copies, Cut(0, [1] * degree), Cut(dim + 1, sizes)).squeeze(0)

    def locate(self, x: Tensor, dim: int) -> tuple[int, int]:
        """Return the position of this rank's first token, and the number of tokens on all ranks."""
        [sizes] = self.token_counts("dropout", [x], dim)
        self._check_order(sizes, "sequence.dropout")
        return sum(sizes[: self.group.place]), sum(sizes)

    def draw(self, make: Callable[[], Result]) -> Result:
        """Return `make()`, and accept the random numbers that it draws."""
        if not (self.in_forward and self.is_split):
            return make()
        self._check_nothing_drawn()
        result = make()
        self.random_state = self._generator_states()
        return result

    @torch.compiler.disable
    def attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attend over all tokens with this rank's heads, and return all heads of this rank's tokens."""
        degree, heads = self.group.size, query.shape[HEADS]
        if heads % degree:
            raise UserError(
                f"engine.sequence_parallel={degree} does not divide the {heads} heads of an attention layer. "
                "Add that number to the task's `sequence_parallel_heads`, and use a degree that divides it."
            )
        if options["dropout_p"]:
            raise UserError(
                "Attention with dropout_p above 0 would drop other weights at each "
                "engine.sequence_parallel. Set the model's attention dropout to 0."
            )
        queries, keys = self.token_counts("attention", [query, key], TOKENS)
        if options["attn_mask"] is not None or options["is_causal"]:
            for sizes in (queries, keys):
                self._check_order(sizes, "Attention with a mask or is_causal")
        if options["attn_mask"] is not None:
            options["attn_mask"] = self._own_heads_of_mask(options["attn_mask"], sum(queries), sum(keys))
        inputs = [self._to_heads(x, sizes) for x, sizes in ((query, queries), (key, keys), (value, keys))]
        output = scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], **options)
        return _AllToAll.apply(self, output, Cut(TOKENS, queries), Cut(HEADS, shares(heads, degree)))

    def _to_heads(self, x: Tensor, sizes: list[int]) -> Tensor:
        """Turn (B, heads, own tokens, D) into (B, own heads, tokens, D)."""
        # Attention would cast it anyway, and half precision halves the traffic.
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # Queries on several ranks may share one head of keys and values, and then each rank needs it.
        if (repeats := self.group.size // math.gcd(x.shape[HEADS], self.group.size)) > 1:
            x = x.repeat_interleave(repeats, dim=HEADS)
        return _AllToAll.apply(
            self, x, Cut(HEADS, shares(x.shape[HEADS], self.group.size)), Cut(TOKENS, sizes)
        )

    def _own_heads_of_mask(self, mask: Tensor, queries: int, keys: int) -> Tensor:
        if any(
            size not in (1, count) for size, count in zip(mask.shape[::-1], (keys, queries), strict=False)
        ):
            raise UserError(
                f"An attention mask of shape {tuple(mask.shape)} does not cover the {queries} queries and "
                f"{keys} keys of all ranks. Do not split the mask."
            )
        if mask.ndim < 3 or mask.shape[HEADS] == 1:
            return mask
        return mask.chunk(self.group.size, dim=HEADS)[self.group.place]

    def token_counts(self, call: str, tensors: list[Tensor], dim: int) -> list[list[int]]:
        """Return every rank's number of tokens for each tensor, and refuse ranks that differ otherwise."""
        shapes = [list(tensor.shape) for tensor in tensors]
        counts = [shape.pop(dim) for shape in shapes]
        reports = self.group.gather([f"{call} of {shapes}", counts])
        if len(calls := dict.fromkeys(description for description, _ in reports)) > 1:
            raise UserError(
                f"Ranks that share a micro-batch call sequence.{' and sequence.'.join(calls)}, where the "
                "shapes leave out the tokens. They must make the same calls: check `dim`, and do not branch "
                "on split tokens."
            )
        return [list(column) for column in zip(*(counts for _, counts in reports), strict=True)]

    def concatenations(self) -> Iterator[list[int]]:
        """Yield each rank's number of tokens for the ways to concatenate two or three split tensors."""
        parts = [shares(length, self.group.size) for length in self.split_lengths]
        for chosen in (*itertools.combinations_with_replacement(parts, 2), *itertools.combinations(parts, 3)):
            yield [sum(sizes) for sizes in zip(*chosen, strict=True)]

    def _check_order(self, sizes: list[int], what: str) -> None:
        """Refuse tokens that were concatenated after the split, since rank order is then not their order."""
        is_one_tensor = sum(sizes) in self.split_lengths and sizes == shares(sum(sizes), self.group.size)
        if not is_one_tensor and sizes in self.concatenations():
            raise UserError(
                f"{what} depends on the order of its {sum(sizes)} tokens, which seem to be several tensors "
                "that were split one by one. Concatenate or flatten them first, and then split the result."
            )

    def _generator_states(self) -> object:
        """Return a value that changes whenever torch draws a random number. It needs no read from a GPU."""
        device = self.group.ranks.device
        offset = torch.cuda.default_generators[device.index].get_offset() if device.type == "cuda" else 0
        return torch.get_rng_state().numpy().tobytes(), offset

    def _check_nothing_drawn(self) -> None:
        if self.random_state is not None and self.random_state != self._generator_states():
            raise UserError(
                "The task draws random numbers while its tokens are split, as dropout does, so its result "
                "would depend on engine.sequence_parallel. Set that dropout to 0, draw before the first "
                "split, or use ds_train.sequence.dropout or .draw."
            )

    def all_to_all(self, x: Tensor, scatter: Cut, gather: Cut) -> Tensor:
        """Send each rank its piece of x along `scatter`, and concatenate what arrives along `gather`."""
        pieces = x.split(list(scatter.sizes), scatter.dim)
        shapes = [list(pieces[self.group.place].shape) for _ in pieces]
        for shape, size in zip(shapes, gather.sizes, strict=True):
            shape[gather.dim] = size
        sent_sizes, received_sizes = [piece.numel() for piece in pieces], list(map(math.prod, shapes))
        sent, received = x.new_empty(sum(sent_sizes)), x.new_empty(sum(received_sizes))
        for part, piece in zip(sent.split(sent_sizes), pieces, strict=True):
            part.view(piece.shape).copy_(piece)
        self._transfer(received, sent, received_sizes, sent_sizes)
        parts = zip(received.split(received_sizes), shapes, strict=True)
        return torch.cat([part.view(shape) for part, shape in parts], gather.dim)

    def _transfer(
        self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> None:
        """Exchange flat tensors as bytes, which any backend can send."""
        dist.all_to_all_single(
            received.view(torch.uint8),
            sent.view(torch.uint8),
            [size * sent.element_size() for size in received_sizes],
            [size * sent.element_size() for size in sent_sizes],
            group=self.process_group,
        )


class _AllToAll(torch.autograd.Function):
    """`Exchange.all_to_all`, whose gradient travels the same way back."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, x: Tensor, scatter: Cut, gather: Cut) -> Tensor:
        ctx.exchange, ctx.cuts = exchange, (gather, scatter)
        return exchange.all_to_all(x, scatter, gather)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        if ctx.exchange.in_forward:  # Only the mean over the ranks is the true gradient.
            raise UserError(
                "The task takes a gradient through split tokens, as a gradient penalty does, and each rank "
                "would get only a part of it. Do not split that network, or use engine.sequence_parallel=1."
            )
        return None, ctx.exchange.all_to_all(gradient, *ctx.cuts), None, None
