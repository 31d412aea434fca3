"""Says which degrees of sequence parallelism a task allows, and how tokens are shared out at a degree."""

import math
from collections.abc import Iterator, Sequence

from ds_train.config.schema import divisors
from ds_train.errors import joined_with_or
from ds_train.task import Task


def shares(tokens: int, degree: int) -> list[int]:
    """Return each rank's number of tokens. They differ by at most one, and the first ranks get more."""
    return [tokens // degree + (place < tokens % degree) for place in range(degree)]


def allowed_degrees(heads: Sequence[int]) -> list[int]:
    """Return the degrees that divide all of these numbers of heads, in rising order. The first is 1."""
    return divisors(math.gcd(*heads) or 1)


def degree_errors(task: Task, degree: int) -> Iterator[str]:
    """Yield an error message if the task cannot be trained at this degree."""
    name, heads = type(task).__name__, task.sequence_parallel_heads
    if degree > 1 and not heads:
        yield (
            f"engine.sequence_parallel={degree}: {name} does not split its tokens. Use 1, or split them with "
            "ds_train.sequence and set the task's `sequence_parallel_heads`."
        )
    elif degree not in allowed_degrees(heads):
        yield (
            f"engine.sequence_parallel={degree} does not divide the {' and '.join(map(str, heads))} "
            f"attention heads of {name}. Use {joined_with_or(allowed_degrees(heads))}."
        )
