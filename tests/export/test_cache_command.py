"""`t5serve cache list` and `t5serve cache remove`."""

import re
import shutil

import pytest
from click.testing import CliRunner

from t5serve.bundle.manifest import FORMAT_VERSION
from t5serve.cli import commands
from t5serve.errors import SetupError
from tests.compatibility.second_program import BUNDLES


@pytest.fixture
def cache_dir(tiny_bundle, tmp_path):
    folder = tmp_path / "cache"
    shutil.copytree(tiny_bundle, folder / "new")
    shutil.copytree(BUNDLES / "t5-int8", folder / "old")
    shutil.copytree(tiny_bundle, folder / ".new.partial")
    (shutil.copytree(tiny_bundle, folder / "spoiled") / "t5serve.json").unlink()
    (folder / "notes").mkdir()
    return folder


def cache_command(cache_dir, *arguments):
    variables = {"T5SERVE_CACHE_DIR": str(cache_dir)}
    return CliRunner().invoke(commands, ["cache", *arguments], env=variables, catch_exceptions=False)


def listed(cache_dir):
    return [re.split(" {2,}", line) for line in cache_command(cache_dir, "list").stdout.splitlines()]


def test_list_shows_each_bundle_and_nothing_else(cache_dir):
    header, new, old, spoiled, unfinished = listed(cache_dir)

    assert header == ["NAME", "MODEL", "OPTIONS", "REVISION", "FORMAT", "SIZE"]
    assert new[:5] == ["new", "tiny", "-", "-", str(FORMAT_VERSION)]
    assert old == ["old", "t5-int8", "--precision int8 --decoder", "-", "2", "511.3KB"]
    assert spoiled[0] == "spoiled" and "damaged" in spoiled[1]
    assert unfinished[:2] == [".new.partial", "(an unfinished export)"]


def test_a_cache_that_does_not_exist_is_empty(tmp_path):
    result = cache_command(tmp_path / "elsewhere", "list", "--cache-dir", str(tmp_path / "none"))
    assert (result.exit_code, result.stdout) == (0, "")
    assert f"no bundles in {tmp_path / 'none'}" in result.stderr


def test_remove_takes_the_named_bundles_alone(cache_dir):
    assert cache_command(cache_dir, "remove", "old", "spoiled", "old").stdout.count("Removed") == 2
    assert {path.name for path in cache_dir.iterdir() if path.is_dir()} == {"new", ".new.partial", "notes"}


def test_remove_takes_what_a_killed_export_left(cache_dir):
    cache_command(cache_dir, "remove", ".new.partial")
    assert {path.name for path in cache_dir.iterdir() if path.is_dir()} == {"new", "old", "spoiled", "notes"}


def test_removing_a_link_leaves_its_target(cache_dir):
    (cache_dir / "link").symlink_to(cache_dir / "new")
    cache_command(cache_dir, "remove", "link")
    assert [row[0] for row in listed(cache_dir)[1:]] == ["new", "old", "spoiled", ".new.partial"]


@pytest.mark.parametrize("name", ["tiny", "notes", "../cache/new", ""])
def test_one_wrong_name_removes_nothing(cache_dir, name):
    before = sorted(cache_dir.rglob("*"))
    with pytest.raises(SetupError, match="nothing was removed"):
        cache_command(cache_dir, "remove", "old", name)
    assert sorted(cache_dir.rglob("*")) == before
