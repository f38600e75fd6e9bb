"""A program and bundles from the first release see today what they saw then."""

import json
from pathlib import Path

import pytest

from tests.compatibility.program import PARTS

RECORDED = json.loads(Path(__file__).with_name("format-1.json").read_text())
# Another CPU rounds in another order. In int8 that can move a value to the next of its 255 levels.
TOLERANCES = {"sentence": 0.02}


def differences(recorded, seen, tolerance, path=""):
    """A later release may add fields. Everything that was recorded must still be there, and equal."""
    if isinstance(recorded, dict) and isinstance(seen, dict):
        for name, value in recorded.items():
            yield from differences(value, seen.get(name, "missing"), tolerance, f"{path}.{name}")
    elif isinstance(recorded, list) and isinstance(seen, list) and len(recorded) == len(seen):
        for index, value in enumerate(recorded):
            yield from differences(value, seen[index], tolerance, f"{path}[{index}]")
    elif isinstance(recorded, float) and isinstance(seen, float):
        if not abs(recorded - seen) <= tolerance:
            yield f"{path} was {recorded}, and is {seen}"
    elif type(recorded) is not type(seen) or recorded != seen:
        yield f"{path} was {recorded!r:.200}, and is {seen!r:.200}"


@pytest.mark.parametrize("part", PARTS)
def test_replay(part):
    seen = json.loads(json.dumps(PARTS[part]()))
    assert list(differences(RECORDED[part], seen, TOLERANCES.get(part, 1e-4)))[:10] == []


@pytest.mark.parametrize("seen", [{}, {"a": [1.01, 2]}, {"a": [1.0, 2.0]}, {"a": [1.0]}, {"a": None}])
def test_the_comparison_sees_a_break(seen):
    assert list(differences({"a": [1.0, 2]}, seen, 1e-4))
