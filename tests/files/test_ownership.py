"""Without --overwrite, the job replaces only what is exactly as a job wrote it. It exposes nothing."""

import json
import os
import shutil
import signal
import stat

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from safetensors.numpy import save_file

from tests.files.running import OUTPUTS, listing, read_output, run_job, start_job


@pytest.fixture
def run(tiny_bundle, write_jsonl, tmp_path):
    def run(output_name, *flags, ids="ab"):
        source = write_jsonl((id, f"the cat {id}") for id in ids)
        return run_job(source, "-o", tmp_path / output_name, "--model", tiny_bundle, *flags)

    return run


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("out.partial/notes.txt", "precious", 0),
        ("out.partial/records", "precious", 1),
        ("out.partial/output/a.safetensors", "precious", 1),
        ("out.partial/job.json", "{}", 1),
        ("out.partial", "precious", 1),
        ("out.lock", "precious", 0),
        ("out.lock", "", 0),
        ("out.rejects.jsonl", '{"id": "a", "reason": "blurry"}\n', 1),
        ("out.job.json", '{"precious": true}', 1),
        ("out", "precious", 1),
    ],
)
def test_files_beside_the_output_are_safe(run, tmp_path, name, content, status):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(content)
    for flags in ([], ["--update"], ["--overwrite"]):
        ran = run("out", *flags)
        assert ran.status == status, ran.log
        assert (tmp_path / name).read_text() == content


@pytest.mark.parametrize("name", ["lora", "a"])
def test_a_lora_in_the_place_of_a_deleted_output_is_safe(run, tmp_path, name):
    run("out")
    shutil.rmtree(tmp_path / "out")
    (tmp_path / "out").mkdir()
    save_file({"lora_A": np.ones(3)}, tmp_path / f"out/{name}.safetensors", metadata={"id": name})
    for flags in ([], ["--update"], ["--overwrite"]):
        ran = run("out", *flags)
        assert ran.status == 1 and f"{name}.safetensors" in ran.log and "which no job wrote" in ran.log
        assert listing(tmp_path / "out") == {f"{name}.safetensors"}


def test_an_update_leaves_other_files_in_the_folder(run, tmp_path):
    run("out")
    (tmp_path / "out/notes.md").write_text("precious")
    shutil.copy(tmp_path / "out/a.safetensors", tmp_path / "out/backup.safetensors")
    (tmp_path / "out/link.safetensors").symlink_to("b.safetensors")
    os.mkfifo(tmp_path / "out/pipe.safetensors")
    (tmp_path / "out/empty.safetensors").touch()
    others = {"notes.md", "backup.safetensors", "link.safetensors", "pipe.safetensors", "empty.safetensors"}
    assert "has finished before" in run("out").log
    assert "would delete" in run("out", "--overwrite").log
    assert "holds 'link.safetensors', which no job wrote" in run("out", "--update", ids=["link"]).log
    assert "holds 'notes.md', which no job wrote" in run("out", "--update", ids=["notes.md/a"]).log
    assert run("out", "--update", ids="bc").status == 0
    assert listing(tmp_path / "out") == {"b.safetensors", "c.safetensors", *others}


def assert_stops_until_overwritten(run, path, *flags):
    content = path.read_bytes()
    for more in ([], ["--update"]):
        ran = run(*flags, *more)
        assert ran.status == 1 and "is not as a job wrote it" in ran.log and "add --overwrite" in ran.log, ran.log
        assert path.read_bytes() == content
    assert run(*flags, "--overwrite").status == 0
    assert "has finished before" in run(*flags).log


HDF5_CHANGES = {
    "dataset": lambda file: file.update({"embedding": [1.0]}),
    "dataset in a group": lambda file: file.update({"a/queries": [1.0]}),
    "centring": lambda file: file["a/embedding"].write_direct(file["a/embedding"][()] - 1),
    "attribute of the file": lambda file: file.attrs.update(cluster=1),
    "attribute of an entry": lambda file: file["a"].attrs.update(cluster=[1, 2]),
    "attribute of a tensor": lambda file: file["a/embedding"].attrs.update(cluster=1),
    "kept column": lambda file: file["a"].attrs.update(text="another"),
    "external link": lambda file: file.update({"more": h5py.ExternalLink("more.h5", "/vectors")}),
    "hard link": lambda file: file.update({"second name": file["a"]}),
    "subgroup": lambda file: file.create_group("a/analysis"),
}


@pytest.mark.parametrize("change", HDF5_CHANGES)
@pytest.mark.parametrize("has_state", [True, False])
def test_a_change_to_an_hdf5_file_is_safe(run, tmp_path, monkeypatch, change, has_state):
    monkeypatch.setattr("t5serve.files.writers.hdf5.Hdf5Writer.is_safe_to_read", lambda self: True)  # saves a process
    flags = ["out.h5", "--pooling", "mean", "--keep-encoding", "--keep-columns", "text"]
    run(*flags)
    with h5py.File(tmp_path / "out.h5", "a") as file:
        HDF5_CHANGES[change](file)
    if not has_state:
        (tmp_path / "out.h5.job.json").unlink()
    assert_stops_until_overwritten(run, tmp_path / "out.h5", *flags)


@pytest.mark.parametrize("output_name", OUTPUTS)
@pytest.mark.parametrize(
    "change",
    [
        lambda content: b"",
        lambda content: content[:-9],
        lambda content: content + b"notes",
        lambda content: content.replace(b"the cat a", b"the dog a"),
    ],
    ids=["emptied", "cut", "longer", "kept value"],
)
def test_a_damaged_output_needs_overwrite(run, tmp_path, output_name, change):
    run(output_name, "--keep-columns", "text")
    path = tmp_path / ("out/a.safetensors" if output_name == "out" else output_name)
    path.write_bytes(change(path.read_bytes()))
    assert_stops_until_overwritten(run, path, output_name, "--keep-columns", "text")


@pytest.mark.parametrize("has_state", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_damage_that_makes_libhdf5_loop_is_an_error(tiny_bundle, write_jsonl, texts, tmp_path, has_state):
    output = tmp_path / "out.h5"
    arguments = [write_jsonl(texts.items()), "-o", output, "--model", tiny_bundle, "--pooling", "mean"]
    run_job(*arguments)
    content = output.read_bytes()
    output.write_bytes(content[:4096] + bytes(4096) + content[8192:])
    if not has_state:
        (tmp_path / "out.h5.job.json").unlink()
    child = start_job([*arguments, "--update"])
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 1


def test_a_changed_rejects_file_is_safe(run, tmp_path):
    rejects = tmp_path / "out.rejects.jsonl"
    assert run("out", ids="aba").status == 3
    content = rejects.read_text().replace("duplicate id", "duplicate id, ask why")
    rejects.write_text(content)
    assert "out.rejects.jsonl is not as a job wrote it" in run("out", "--update").log
    assert rejects.read_text() == content
    assert run("out", "--overwrite").status == 0 and not rejects.exists()


def test_a_mended_rejects_file_is_safe_as_the_input(run, tiny_bundle, write_jsonl, tmp_path):
    assert run("out", ids="aba").status == 3
    mended = write_jsonl([("c", "the cat")], "out.rejects.jsonl")
    content = mended.read_text()
    assert "is the input" in run_job(mended, "-o", tmp_path / "out", "--model", tiny_bundle, "--overwrite").log
    assert mended.read_text() == content


def test_a_note_in_the_state_is_safe(run, tmp_path):
    run("out")
    state = tmp_path / "out.job.json"
    content = json.dumps(json.loads(state.read_text()) | {"note": "precious"})
    state.write_text(content)
    for flags in ([], ["--update"]):
        assert "out.job.json was edited" in run("out", *flags).log
        assert state.read_text() == content


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_an_output_keeps_its_mode(run, tmp_path, output_name):
    output = tmp_path / output_name
    file = output / "a.safetensors" if output_name == "out" else output
    run(output_name)
    assert mode_of(file) == mode_of(tmp_path / "input.jsonl")  # that of any new file
    output.chmod(0o700)
    file.chmod(0o600)
    modes = mode_of(output), mode_of(file)
    assert run(output_name, "--update", "--keep-columns", "text", ids="abc").status == 0
    assert (mode_of(output), mode_of(file)) == modes
    assert run(output_name, "--overwrite").status == 0
    assert mode_of(output) == modes[0]


@pytest.mark.parametrize("output_name", ["out.h5", "out"])
def test_the_jobs_own_files_are_private(tiny_bundle, write_jsonl, texts, tmp_path, output_name):
    source = write_jsonl([*texts.items(), ("secret", None)])
    source.chmod(0o600)
    arguments = [source, "-o", tmp_path / output_name, "--model", tiny_bundle]
    child = start_job(arguments, tmp_path, fatal_step=14)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    partial = tmp_path / f"{output_name}.partial"
    assert {mode_of(path) for path in [partial, *partial.rglob("*")]} == {0o600, 0o700}
    assert run_job(*arguments).status == 3
    assert mode_of(tmp_path / f"{output_name}.rejects.jsonl") == 0o600


def test_another_option_is_named_before_the_limit_that_follows_from_it(run):
    run("out.h5", "--pooling", "mean")
    assert "another --window (not given, and now 16)" in run("out.h5", "--pooling", "mean", "--window", 16).log


def test_a_file_that_no_job_wrote_needs_overwrite(run, tmp_path):
    table = tmp_path / "out.parquet"
    run("out.parquet")
    extended = pyarrow.parquet.read_table(table).append_column("cluster", pyarrow.array([1, 2]))
    pyarrow.parquet.write_table(extended, table)
    for content in (table.read_bytes(), b"precious"):
        table.write_bytes(content)
        assert "add --overwrite" in run("out.parquet", "--update").log
        assert "is the input" in run_job(table, "-o", table, "--overwrite").log
        assert table.read_bytes() == content
    assert run("out.parquet", "--overwrite").status == 0
    assert list(read_output(table)) == ["a", "b"]
