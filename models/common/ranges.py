"""Names the ranges of numbers that the families' config keys accept."""

from typing import Annotated

from pydantic import Field

Fraction = Annotated[float, Field(ge=0, le=1)]
"""A number from 0 to 1, with both ends allowed."""
Probability = Annotated[float, Field(ge=0, lt=1)]
"""A number from 0 to below 1, such as a dropout rate."""
