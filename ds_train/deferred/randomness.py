"""Keeps track of torch's random generator while the operations that draw from it are only recorded.

The state after such an operation is not known until it has run. So the generator is put into a made-up state
that stands for it. A constructor may seed, save and restore the generator as it likes: whatever state it is
in when the next operation draws is either such a stand-in, or real.
"""

import itertools

import torch
from torch import Tensor

from ds_train.deferred.recipes import Computed, generator_state

FIRST_WORD = slice(24, 32)
"""The bytes of a CPU generator's state that hold its first word, of which it uses 32 bits."""

_numbers = itertools.count(1)
_stand_ins: dict[int, Computed] = {}
"""Maps the hash of a made-up state to the operation after which the generator would be in the real one."""


def current_state(generator: torch.Generator) -> Tensor | Computed:
    """Return the generator's state, or the recorded operation that leads to it."""
    state = generator.get_state()
    return _stand_ins.get(_hash(state), state)


def advance_past(operation: Computed, generator: torch.Generator | None) -> None:
    """Leave the generator as if `operation` had drawn from it. None is the global generator.

    A generator of the task's own may be used after the recording has ended, so it gets its real state.
    """
    if generator:
        generator.set_state(generator_state(operation))
        return
    state = torch.get_rng_state()
    state[FIRST_WORD].view(torch.int64).fill_(next(_numbers))
    torch.set_rng_state(state)
    _stand_ins[_hash(torch.get_rng_state())] = operation


def make_real(generator: torch.Generator) -> None:
    """Put the generator into its real state, before an operation draws from it at once."""
    generator.set_state(generator_state(current_state(generator)))


def forget_stand_ins() -> None:
    """Let go of the recorded operations, but for the one that the global generator's state stands for."""
    current = _hash(torch.get_rng_state())
    for key in _stand_ins.keys() - {current}:
        del _stand_ins[key]


def _hash(state: Tensor) -> int:
    return hash(state.numpy().tobytes())
