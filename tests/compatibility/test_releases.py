"""The programs and bundles of each release see today what they saw then."""

import json
from pathlib import Path

import pytest

from t5serve.bundle.folder import Bundle
from tests.compatibility import program, second_program, third_program

PROGRAMS = {"format-1": program.PARTS, "format-2": second_program.PARTS, "format-3": third_program.PARTS}


def int8_error(folder):
    """Each release has rounded int8 in its own way. The bundle's manifest has the error that this gave."""
    return Bundle.open(folder).manifest.verification.max_encoding_error


TOLERANCES = {
    ("format-1", "sentence"): int8_error(program.BUNDLES / "sentence"),
    # That release rounded only the weights. Now they are rounded again, and so are the inputs.
    ("format-2", "t5-int8"): 2 * int8_error(second_program.BUNDLES / "t5-int8"),
}
# The upgrade steps in CHANGELOG.md. These tiny models lack the labels, so their /rerank was refused even then.
CHANGED = {".info.reranker was 'monoT5', and is None"}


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


@pytest.fixture(scope="module")
def warm_cache(bundle_of):
    """The bundles that the programs name are migrated here. Those that they put in a cache migrate by themselves."""
    releases = (program, second_program, third_program)
    migrated = [bundle_of(folder) for release in releases for folder in release.BUNDLES.iterdir()]
    return migrated[0].parent


@pytest.mark.parametrize(("release", "part"), [(release, part) for release in PROGRAMS for part in PROGRAMS[release]])
def test_replay(warm_cache, monkeypatch, release, part):
    monkeypatch.setenv("T5SERVE_CACHE_DIR", str(warm_cache))
    recorded = json.loads(Path(__file__).with_name(f"{release}.json").read_text())[part]
    seen = json.loads(json.dumps(PROGRAMS[release][part]()))
    found = differences(recorded, seen, TOLERANCES.get((release, part), 1e-4))
    assert [difference for difference in found if difference not in CHANGED][:10] == []


@pytest.mark.parametrize("seen", [{}, {"a": [1.01, 2]}, {"a": [1.0, 2.0]}, {"a": [1.0]}, {"a": None}])
def test_the_comparison_sees_a_break(seen):
    assert list(differences({"a": [1.0, 2]}, seen, 1e-4))
