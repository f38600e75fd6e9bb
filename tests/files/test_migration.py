"""Jobs that earlier releases finished, or were killed in, go on today.

format-1/ was written by 0ac1a1e and format-2/ by 96780e3, each with the flags below and a bundle of its own time.
embeddings.json has what that release's `Model` gave. Each killed job has stored more records than its state counts.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import h5py
import pytest

from t5serve import Model
from tests.files.running import (
    OUTPUTS,
    assert_same_output,
    listing,
    read_descriptions,
    read_output,
    read_rejects,
    run_job,
)

BUNDLES = Path(__file__).parents[1] / "compatibility"
RELEASES = {1: ("format-2/t5", []), 2: ("format-3/t5", ["--keep-columns", "label"])}


@dataclass
class RecordedJobs:
    folder: Path
    bundle: Path
    flags: list[str]

    def run(self, output, *more):
        flags = ["--model", self.bundle, "--pooling", "mean", "--max-length", 30, *self.flags, *more]
        return run_job(self.folder / "input.jsonl", "-o", self.folder / output, *flags)

    def expected(self, name="embeddings.json"):
        return {id: {"embedding": vector} for id, vector in json.loads((self.folder / name).read_text()).items()}

    def assert_whole(self, output):
        assert_same_output(self.folder / output, self.expected())
        assert [reject["id"] for reject in read_rejects(self.folder / output)] == ["long", "broken"]

    def contents(self):
        files = [path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".jsonl"]
        return {path: path.read_bytes() for path in files}


@pytest.fixture
def jobs(tmp_path, bundle_of, version):
    """On the bundle as it is once it has been migrated."""
    folder = shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "jobs")
    name, flags = RELEASES[version]
    return RecordedJobs(folder, bundle_of(BUNDLES / name), flags)


each_format = pytest.mark.parametrize("version", RELEASES)
each_output = pytest.mark.parametrize("output_name", OUTPUTS)


@each_output
@pytest.mark.parametrize(("version", "num_saved"), [(1, 7), (2, 4)])
def test_a_killed_job_goes_on(jobs, encoded_ids, output_name, num_saved):
    output = f"killed/{output_name}"
    ran = jobs.run(output)
    assert ran.status == 3 and f"Going on after {num_saved} of" in ran.log, ran.log
    assert encoded_ids() == ["long", *list(jobs.expected())[num_saved:]]
    jobs.assert_whole(output)
    assert not {f"{output_name}.lock", f"{output_name}.partial"} & listing(jobs.folder / "killed")
    [description] = read_descriptions(jobs.folder / output)
    assert description["format_version"] == 3


@each_output
@each_format
def test_a_finished_job_is_left_as_it_is(jobs, encoded_ids, output_name):
    output = f"finished/{output_name}"
    before = jobs.contents()
    ran = jobs.run(output)
    assert ran.status == 3 and "has finished before" in ran.log, ran.log
    assert encoded_ids() == ["long"]
    assert jobs.contents() == before
    jobs.assert_whole(output)


@each_output
@each_format
def test_an_update_keeps_the_results_and_prepares_for_later_ones(jobs, encoded_ids, output_name):
    output = f"finished/{output_name}"
    jobs.run(output, "--update")
    with (jobs.folder / "input.jsonl").open("a") as file:
        file.write('{"id": "broken too"}\n')
    assert "3 rejected" in jobs.run(output, "--update").log
    assert encoded_ids() == ["long", "long"]
    assert_same_output(jobs.folder / output, jobs.expected())


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize(("stage", "flag"), [("finished", "--overwrite"), ("killed", "--update")])
@each_output
def test_format_1_is_not_trusted_once_the_input_has_changed(jobs, stage, flag, output_name):
    source, output = jobs.folder / "input.jsonl", f"{stage}/{output_name}"
    source.write_text(source.read_text().replace("a/0", "b/x").replace('b/1"', 'a/0"').replace("b/x", "b/1"))
    assert f"add {flag}" in jobs.run(output).log
    assert jobs.run(output, flag).status == 3
    expected = jobs.expected()
    swapped = {"b/1": expected.pop("a/0"), "a/0": expected.pop("b/1")}
    assert_same_output(jobs.folder / output, swapped | expected)


@each_format
def test_a_folders_damaged_file_stops_the_job_and_a_missing_one_is_made_again(jobs, encoded_ids):
    damaged = jobs.folder / "finished/out/a/4.safetensors"
    damaged.write_bytes(b"")
    assert f"{damaged} is not as a job wrote it" in jobs.run("finished/out").log
    damaged.unlink()
    jobs.run("finished/out")
    assert encoded_ids() == ["long", "a/4"]
    jobs.assert_whole("finished/out")


@pytest.mark.parametrize("version", [2])
def test_a_users_change_to_format_2_is_safe(jobs):
    with h5py.File(jobs.folder / "finished/out.h5", "a") as file:
        file["a%2F0"][...] -= 1
    before = jobs.contents()
    assert "is not as a job wrote it" in jobs.run("finished/out.h5", "--update").log
    assert jobs.contents() == before


@pytest.mark.parametrize("version", [2])
def test_a_folder_that_format_2_had_moved_comes_back(jobs, encoded_ids):
    assert jobs.run("killed-update/out", "--update").status == 3
    assert encoded_ids() == ["long"]
    (jobs.folder / "killed-update/out/notes.md").unlink()
    jobs.assert_whole("killed-update/out")


@pytest.mark.parametrize("version", [2])
@pytest.mark.parametrize("is_same_model", [True, False])
def test_format_2_goes_on_with_its_bundle_migrated_again(jobs, bundle_of, tmp_path, monkeypatch, is_same_model):
    """96780e3 had migrated this job's bundle, and the job knows only the fingerprint that this gave."""
    jobs.bundle = bundle_of(BUNDLES / ("format-2/t5-int8" if is_same_model else "format-2/umt5"))
    change_info(monkeypatch, model="t5-int8", precision="int8", bundle_fingerprint="another rounding")
    ran = jobs.run("migrated-bundle/out.parquet")
    if not is_same_model:
        assert "another model" in ran.log
        return
    assert ran.status == 3 and "Going on after 4 of" in ran.log, ran.log
    expected = jobs.expected("migrated-bundle/embeddings.json")
    found = read_output(jobs.folder / "migrated-bundle/out.parquet")
    assert list(found) == list(expected)
    for id in list(expected)[:4]:
        assert found[id] == expected[id]


@each_output
def test_a_job_goes_on_with_its_bundle_migrated_elsewhere(
    tiny_bundle, write_jsonl, tmp_path, monkeypatch, encoded_ids, output_name
):
    def update(ids, fingerprint, original):
        change_info(monkeypatch, bundle_fingerprint=fingerprint, migrated_from=[original])
        source = write_jsonl((id, f"the cat {id}") for id in ids)
        return run_job(source, "-o", tmp_path / output_name, "--model", tiny_bundle, "--update")

    update("a", "one CPU's", "original")
    assert update("ab", "another CPU's", "original").status == 0
    assert encoded_ids() == ["a", "b"]
    assert "another model" in update("abc", "a third", "another original").log


def change_info(monkeypatch, **changes):
    info = Model.info
    monkeypatch.setattr(Model, "info", lambda self: info(self) | changes)
