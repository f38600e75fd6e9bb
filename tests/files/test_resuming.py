"""A job that is killed, runs out of disk, is changed or is started twice."""

import itertools
import json
import os
import re
import shutil
import signal
from types import SimpleNamespace

import pytest

from tests.files.running import OUTPUTS, assert_same_output, listing, read_output, read_rejects, run_job, start_job
from tests.support.checkpoints import prose, save_t5
from tests.support.serving import on_a_full_disk, run, wait_until


class Setting:
    """An input with rejects near its start and its end, and what an unbroken run makes of it."""

    def __init__(self, folder, write_jsonl, bundle, output_name, num_records):
        records = [(f"{seed % 2}/{seed}", prose(3 + seed % 5, seed)) for seed in range(num_records)]
        records[2] = ("long", "a " * 200)
        if not output_name.endswith(".parquet"):  # where a duplicate id is no fault
            records[-1] = records[0]
        self.records = records
        self.folder = folder / "outputs"
        self.output = self.folder / output_name
        self.partial = self.folder / f"{output_name}.partial"
        self.arguments = [write_jsonl(records), "-o", self.output, "--model", bundle, "--max-length", 100]
        assert run_job(*self.arguments).status == 3
        self.expected = read_output(self.output)
        self.rejects = read_rejects(self.output)
        self.names = listing(self.folder)
        shutil.rmtree(self.folder)

    def run_until(self, fatal_step, *flags):
        child = start_job([*self.arguments, *flags], self.folder, fatal_step)
        child.join()
        return child.exitcode

    def kill_midway(self, *flags):
        """Returns the number of records that it had written."""
        assert self.run_until(22 if self.output.suffix else 40, *flags) == -signal.SIGKILL
        return self.num_written()

    def num_written(self):
        try:
            return json.loads((self.partial / "job.json").read_text())["written"]
        except FileNotFoundError:
            return 0

    def assert_whole(self):
        assert_same_output(self.output, self.expected)
        assert read_rejects(self.output) == self.rejects

    def go_on(self, *flags):
        ran = run_job(*self.arguments, *flags)
        assert ran.status == 3, ran.log
        self.assert_whole()
        assert listing(self.folder) == self.names
        return ran


@pytest.fixture
def setting(tmp_path, write_jsonl, tiny_bundle):
    return lambda output_name, num_records: Setting(tmp_path, write_jsonl, tiny_bundle, output_name, num_records)


@pytest.mark.parametrize(
    ("output_name", "flag"),
    [
        ("out.parquet", "--update"),
        pytest.param("out.h5", "--update", marks=pytest.mark.slow),
        pytest.param("out", "--update", marks=pytest.mark.slow),
        *(pytest.param(output_name, "--overwrite", marks=pytest.mark.slow) for output_name in OUTPUTS),
    ],
)
def test_a_kill_before_any_change_to_a_file_loses_nothing(
    setting, write_jsonl, tmp_path, encoded_ids, output_name, flag
):
    """The output before the job has one other record, and one of the job's texts under another id."""
    job = setting(output_name, 5)
    earlier = [job.records[0], ("gone/1", "winter"), ("moved", job.records[1][1])]
    run_job(write_jsonl(earlier, "earlier.jsonl"), *job.arguments[1:])
    before = shutil.copytree(job.folder, tmp_path / "before")
    expected_before = read_output(job.output)
    is_changed_in_place = job.output.is_dir() and flag == "--update"
    notes = job.output / "notes.md"
    for step in itertools.count(1):
        if is_changed_in_place:
            notes.write_text("precious")
        status = job.run_until(step, flag)
        if status != -signal.SIGKILL:
            break
        if is_changed_in_place:
            assert notes.read_text() == "precious"
            notes.unlink()
        elif job.output.exists():
            is_new = "moved" not in read_output(job.output)
            assert_same_output(job.output, job.expected if is_new else expected_before)
        encoded_ids()
        job.go_on(flag)
        if flag == "--update":
            assert not {"0/0", "1/1"} & set(encoded_ids())
        shutil.rmtree(job.folder)
        shutil.copytree(before, job.folder)
    assert status == 3 and step > 12


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_what_was_saved_is_not_encoded_again(setting, encoded_ids, output_name):
    job = setting(output_name, 60)
    num_written = job.kill_midway()
    assert num_written and not job.output.exists()
    encoded_ids()
    assert "Going on after" in job.go_on().log
    assert len(encoded_ids()) <= 60 - num_written


@pytest.mark.parametrize(
    "damage",
    [lambda log: log + b"half a rec", lambda log: log[:-9], lambda log: b"", lambda log: log[:900] + b"x" + log[901:]],
    ids=["torn", "cut", "emptied", "changed"],
)
def test_damaged_work_is_done_again(setting, damage):
    job = setting("out.h5", 60)
    assert job.kill_midway()
    (job.partial / "records").write_bytes(damage((job.partial / "records").read_bytes()))
    job.go_on()


def test_a_damaged_state_is_refused_until_it_is_deleted(setting, encoded_ids):
    job = setting("out.h5", 10)
    job.go_on()
    (job.folder / "out.h5.job.json").write_text("{")
    assert "is damaged, from a newer t5serve, or not a job's" in run_job(*job.arguments, "--overwrite").log
    (job.folder / "out.h5.job.json").unlink()
    assert "add --update" in run_job(*job.arguments).log
    encoded_ids()
    job.go_on("--update")
    assert encoded_ids() == ["long"]


@pytest.mark.parametrize(
    ("output_name", "room"),
    [
        ("out.h5", 0.99),
        *(pytest.param(output_name, 0.5, marks=pytest.mark.slow) for output_name in ("out.parquet", "out")),
    ],
)
def test_a_write_that_fails_ends_in_a_message_and_loses_nothing(setting, output_name, room):
    """`room` limits each file, as a share of the output's largest. In HDF5, only the last step then fails."""
    job = setting(output_name, 20)
    job.go_on()
    limit = int(room * max(path.stat().st_size for path in job.folder.rglob("*") if path.is_file()))
    shutil.rmtree(job.folder)
    full = run("encode", *job.arguments, **on_a_full_disk(limit))
    assert full.returncode == 1 and "Traceback" not in full.stderr, full.stderr
    assert "File too large" in full.stderr and "The same command goes on" in full.stderr.splitlines()[-1]
    assert not job.output.exists()
    assert ("Going on after 18 of" in job.go_on().log) == (output_name == "out.h5")


@pytest.mark.parametrize(("output_name", "copies"), [("out", 1), ("out.parquet", 2)])
def test_a_job_that_cannot_fit_stops_after_its_first_results(
    tiny_bundle, write_jsonl, tmp_path, monkeypatch, encoded_ids, output_name, copies
):
    source = write_jsonl((number, f"the cat {number % 10}") for number in range(200))
    padding = ["--pad-to", 16, "--padding", "attended"]
    arguments = [source, "-o", tmp_path / output_name, "--model", tiny_bundle, *padding]
    run_job(source, "-o", tmp_path / "sample.h5", *arguments[3:])
    needed = copies * 200 * sum(tensor.nbytes for tensor in read_output(tmp_path / "sample.h5")["0"].values())
    encoded_ids()

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0.9 * needed))
    stopped = run_job(*arguments)
    assert stopped.status == 1 and re.search(r"will need about [\d.]+ [KM]B more, and its disk has", stopped.log)
    assert len(encoded_ids()) == 8

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed))
    ran = run_job(*arguments)
    assert ran.status == 0 and "Going on after" in ran.log


def test_two_runs_do_not_both_write(setting):
    job = setting("out", 300)
    first = start_job(job.arguments)
    wait_until(job.num_written)
    os.kill(first.pid, signal.SIGSTOP)
    try:
        second = run_job(*job.arguments, "--overwrite")
    finally:
        os.kill(first.pid, signal.SIGCONT)
        first.join()
    assert second.status == 1 and "Another run is writing" in second.log
    assert first.exitcode == 3
    job.assert_whole()


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_model_input_or_option_is_refused(setting, bundle_of, tmp_path, is_finished):
    job = setting("out.parquet", 60)
    if is_finished:
        job.go_on()
    else:
        assert job.kill_midway()
    (tmp_path / "other.txt").write_text("the cat")
    namesake = bundle_of(save_t5(tmp_path / "tiny", seed=1))
    for flags in ([], ["--update"]):
        assert "another model" in run_job(*job.arguments, "--model", namesake, *flags).log
        assert "another --pooling (not given, and now 'max')" in run_job(*job.arguments, "--pooling", "max", *flags).log
        assert "another --max-length (100, and now 99)" in run_job(*job.arguments, "--max-length", 99, *flags).log
    assert "another input" in run_job(tmp_path / "other.txt", *job.arguments[1:]).log
    assert "normalize applies" in run_job(*job.arguments, "--normalize", "--overwrite").log
    assert ("has finished before" if is_finished else "Going on after") in job.go_on("--threads", 1).log

    assert run_job(tmp_path / "other.txt", *job.arguments[1:], "--overwrite").status == 0
    assert list(read_output(job.output)) == ["1"]
    assert listing(job.folder) == {"out.parquet", "out.parquet.job.json"}


def test_a_killed_overwrite_leaves_no_old_output_and_goes_on(setting):
    job = setting("out.h5", 60)
    run_job(*job.arguments, "--pooling", "mean")
    assert job.kill_midway("--overwrite")
    assert not job.output.exists()
    assert "Going on after" in job.go_on("--overwrite").log
