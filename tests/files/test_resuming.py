"""A job that is killed, runs out of disk, is changed or is started twice."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import time

import pytest

from tests.files.running import FORMS, assert_same_output, read_output, read_rejects, run_in_child, run_job
from tests.support.checkpoints import prose, save_t5
from tests.support.serving import on_a_full_disk, run, wait_until

# Children are forked from a process that has done the imports, so each starts in a few milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = ["tests.files.running", "t5serve.files.job", "t5serve.model", "pandas"]
PROCESSES.set_forkserver_preload(["__main__", *PRELOADED])


class Setting:
    """An input with rejects near its start and its end, and what an unbroken run makes of it."""

    def __init__(self, folder, write_jsonl, bundle, form, num_records):
        records = [(f"{seed % 2}/{seed}", prose(1 + seed % 5, seed)) for seed in range(num_records)]
        records[2] = ("long", "a " * 200)
        if not form.endswith(".parquet"):  # where a duplicate id is no fault
            records[-1] = records[0]
        self.folder = folder / "outputs"
        self.output = self.folder / form
        self.arguments = [write_jsonl(records), "-o", self.output, "--model", bundle, "--max-length", 100]
        assert run_job(*self.arguments).status == 3
        self.expected = read_output(self.output)
        self.rejects = read_rejects(self.output)
        self.names = self.listing()
        shutil.rmtree(self.folder)

    def listing(self):
        return {path.name for path in self.folder.iterdir()}

    def start(self, *flags, fatal_step=None):
        child = PROCESSES.Process(target=run_in_child, args=([*self.arguments, *flags], self.folder, fatal_step))
        child.start()
        return child

    def num_done(self):
        try:
            state = json.loads((self.folder / f"{self.output.name}.partial/job.json").read_text())
        except FileNotFoundError:
            return 0
        return state["written"] + state["rejected"]

    def paused(self):
        """A run that has saved something, and holds the lock."""
        child = self.start()
        wait_until(self.num_done)
        os.kill(child.pid, signal.SIGSTOP)
        assert not self.output.exists()
        return child

    def assert_whole(self):
        assert_same_output(self.output, self.expected)
        assert read_rejects(self.output) == self.rejects

    def go_on(self, *flags):
        ran = run_job(*self.arguments, *flags)
        assert ran.status == 3, ran.log
        self.assert_whole()
        assert self.listing() == self.names
        return ran


@pytest.fixture
def setting(tmp_path, write_jsonl, tiny_bundle):
    return lambda form, num_records: Setting(tmp_path, write_jsonl, tiny_bundle, form, num_records)


def kill(child):
    child.kill()
    child.join()


@pytest.mark.parametrize("form", FORMS)
def test_a_kill_before_any_operation_on_a_file_loses_nothing(setting, form):
    job = setting(form, 10)
    for step in itertools.count(1):
        child = job.start(fatal_step=step)
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        if job.output.exists():
            job.assert_whole()
        job.go_on()
        shutil.rmtree(job.folder)
    assert child.exitcode == 3 and step > 25


@pytest.mark.parametrize("form", FORMS)
def test_kills_at_random_moments(setting, form):
    job = setting(form, 800)
    delays = random.Random(0)
    for _ in range(5):
        before = job.num_done()
        child = job.start()
        wait_until(lambda before=before, child=child: job.num_done() > before or not child.is_alive())
        time.sleep(delays.uniform(0, 0.01))
        kill(child)
        assert not job.output.exists()
    num_done = job.num_done()
    assert f"Going on after {num_done} of 800 records" in job.go_on().log


def test_what_a_killed_run_wrote_after_its_last_state_is_dropped(setting):
    job = setting("out.h5", 400)
    kill(job.paused())
    for name in ("records", "rejects.jsonl"):
        with (job.folder / "out.h5.partial" / name).open("ab") as file:
            file.write(b"half a rec")
    job.go_on()


def test_saved_records_that_have_gone_are_noticed(setting):
    job = setting("out.h5", 400)
    kill(job.paused())
    (job.folder / "out.h5.partial/records").write_bytes(b"")
    assert "has lost some of its content" in run_job(*job.arguments).log


def test_a_damaged_state_is_refused_until_overwrite(setting):
    job = setting("out.h5", 10)
    job.go_on()
    (job.folder / "out.h5.job.json").write_text("{")
    assert "is damaged, or from a newer t5serve" in run_job(*job.arguments).log
    job.go_on("--overwrite")


@pytest.mark.parametrize(("form", "room"), [("out.parquet", 0.5), ("out.h5", 0.5), ("out.h5", 1.01), ("out", 0.005)])
def test_a_write_that_fails_ends_in_a_message_and_loses_nothing(setting, form, room):
    """`room` limits each file, as a share of the records' bytes. Above 1, only the last step fails."""
    job = setting(form, 100)
    job.go_on()
    limit = int(room * json.loads((job.folder / f"{form}.job.json").read_text())["record_bytes"])
    shutil.rmtree(job.folder)
    full = run("encode", *job.arguments, **on_a_full_disk(limit))
    assert full.returncode == 1 and "Traceback" not in full.stderr, full.stderr
    assert "File too large. The same command goes on" in full.stderr.splitlines()[-1]
    assert not job.output.exists()
    job.go_on()


def test_two_runs_do_not_both_write(setting):
    job = setting("out", 400)
    first = job.paused()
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
    job = setting("out.parquet", 400)
    if is_finished:
        job.go_on()
    else:
        kill(job.paused())
    (tmp_path / "other.txt").write_text("the cat")
    namesake = bundle_of(save_t5(tmp_path / "tiny", seed=1))
    assert "another model" in run_job(*job.arguments, "--model", namesake).log
    assert "another --pooling (None, and now 'max')" in run_job(*job.arguments, "--pooling", "max").log
    assert "another input" in run_job(tmp_path / "other.txt", *job.arguments[1:]).log
    assert "normalize applies" in run_job(*job.arguments, "--normalize", "--overwrite").log
    assert ("has finished before" if is_finished else "Going on after") in job.go_on("--threads", 1).log

    assert run_job(tmp_path / "other.txt", *job.arguments[1:], "--overwrite").status == 0
    assert list(read_output(job.output)) == ["1"]
    assert job.listing() == {"out.parquet", "out.parquet.job.json"}


def test_a_killed_overwrite_leaves_no_old_output_and_goes_on(setting):
    job = setting("out", 400)
    run_job(*job.arguments, "--pooling", "mean")
    child = job.start("--overwrite")
    wait_until(job.num_done)
    kill(child)
    assert not job.output.exists()
    assert "Going on after" in job.go_on("--overwrite").log


def test_files_that_no_job_wrote_are_safe(setting):
    job = setting("out", 10)
    job.output.mkdir(parents=True)
    (job.output / "lora.safetensors").write_text("precious")
    assert "holds other files" in run_job(*job.arguments, "--overwrite").log
    (job.output / "lora.safetensors").unlink()
    job.go_on()
    (job.output / "notes.md").write_text("precious")
    assert "would delete" in run_job(*job.arguments, "--overwrite").log

    table = job.folder / "table.parquet"
    table.write_text("precious")
    assert "add --overwrite" in run_job(*job.arguments, "-o", table).log
    assert "is the input" in run_job(table, "-o", table, "--overwrite").log
    assert table.read_text() == "precious"
