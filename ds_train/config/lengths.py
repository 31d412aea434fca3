"""Parses a config's lengths and intervals, which are in steps or epochs, and its time limits."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from pydantic_core import CoreSchema, core_schema

# As in "1_000", "1e5" or "2.5_epochs". The groups are the count and the unit.
_LENGTH = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d\d?)?)[_ ]*(step|epoch)?s?")
# SLURM writes times as [days-]hours:minutes:seconds, or as days-hours[:minutes].
_CLOCK_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_DAYS_AND_HOURS = re.compile(r"(\d+)-(\d\d?)(?::([0-5]\d))?")
# As in "1d 12h" or "3h50". A part is a count with a unit, and `rest` is a last count without a unit.
_COUNT = r"(\d+(?:\.\d+)?)[_ ]*"
_TIME_PART = rf"{_COUNT}(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)[_ ]*"
_TIME_IN_UNITS = re.compile(rf"(?:{_TIME_PART})+(?P<rest>{_COUNT})?")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NEXT_UNIT = {"d": "h", "h": "m", "m": "s"}


def parse_seconds(value: object) -> float:
    """Read a number of seconds, "3h50m", "3h50", "230 minutes", or SLURM's "3:50:00" and "1-12"."""
    text = str(value).strip().lower()
    if match := _CLOCK_TIME.fullmatch(text) or _DAYS_AND_HOURS.fullmatch(text):
        fields = zip(match.groups(), _SECONDS.values(), strict=False)  # Both start with the days.
        return sum(int(digits or 0) * seconds for digits, seconds in fields)
    if match := _TIME_IN_UNITS.fullmatch(text):
        parts = [(float(count), unit[0]) for count, unit in re.findall(_TIME_PART, text)]
        if match["rest"]:  # As in "3h50", a last number without a unit has the next smaller unit.
            rest, (count, unit) = float(match["rest"].strip("_ ")), parts[-1]
            smaller = _NEXT_UNIT.get(unit)
            if not smaller or not count.is_integer() or rest * _SECONDS[smaller] >= _SECONDS[unit]:
                raise ValueError(f'its last number, {rest:g}, needs a unit, as in "3h50m"')
            parts.append((rest, smaller))
        return sum(count * _SECONDS[unit] for count, unit in parts)
    if text.count(":") == 1:
        raise ValueError("that could be hours and minutes, or minutes and seconds; write H:MM:SS")
    try:
        return float(text)
    except ValueError:
        raise ValueError('expected seconds, or a time such as "3h50m" or "3:50:00"') from None


@dataclass(frozen=True)
class Length:
    """A number of steps or of epochs. A config writes it as 1000, "1000_steps" or "2.5_epochs"."""

    count: float
    unit: Literal["steps", "epochs"] = "steps"

    @classmethod
    def parse(cls, value: object) -> "Length":
        match = _LENGTH.fullmatch(text := str(value).strip().lower())
        if not match or (text.endswith("s") and not match[2]):
            raise ValueError('expected a count of steps, such as 1000 or "1000_steps", or "10_epochs"')
        count = float(match[1])
        if match[2] != "epoch" and not count.is_integer():
            raise ValueError("a count of steps must be whole")
        return cls(int(count) if count.is_integer() else count, "epochs" if match[2] == "epoch" else "steps")

    def __str__(self) -> str:
        return f"{self.count}_{self.unit}"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse)


@dataclass(frozen=True)
class Clock:
    """Converts lengths to steps.

    A batch may span two epochs, so steps per epoch can be a fraction.
    """

    steps_per_epoch: Fraction

    def steps(self, length: Length) -> int:
        return math.ceil(self._exact_steps(length))

    def is_due(self, step: int, every: Length | None) -> bool:
        """Tell whether a multiple of `every` was reached during the step that brought the count to `step`."""
        if every is None or every.count == 0 or step == 0:
            return False
        return step // self._exact_steps(every) > (step - 1) // self._exact_steps(every)

    def _exact_steps(self, length: Length) -> Fraction:
        return Fraction(str(length.count)) * (self.steps_per_epoch if length.unit == "epochs" else 1)
