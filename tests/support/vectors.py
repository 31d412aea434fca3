"""Compare our outputs with the original implementations'. DS_TRAIN_VECTORS names a folder of other cases."""

import json
import os
import re
from pathlib import Path

import torch

from tests.support.jobs import ROOT

SHIPPED = ROOT / "tests/reference/vectors"
VECTORS = Path(os.environ.get("DS_TRAIN_VECTORS") or SHIPPED)


def cases_where(fits):
    return {
        path.parent: case
        for path in sorted([*VECTORS.glob("*/case.json"), *VECTORS.glob("case.json")])
        if fits(case := json.loads(path.read_text()))
    }


def cases_of(family):
    return cases_where(lambda case: case.get("family") == family)


def assert_matches(case, name, ours, reference):
    """Assert that a tensor matches the reference within the case's tolerance. Integers must be equal.

    The tolerance is text such as "max abs error <= 1e-4 * max(1, ...); 1e-3 for sample".
    """
    own = re.search(rf"; (\S+) for {name}\b", case["tolerance"]) or re.search(
        r"<= (\S+) \*", case["tolerance"]
    )
    tolerance = float(own[1]) * max(1, reference.abs().max().item()) if reference.is_floating_point() else 0
    torch.testing.assert_close(ours, reference, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}")


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())
