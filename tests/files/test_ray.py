"""The file job on a real local Ray."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

pytest.importorskip("ray.data")

from t5serve.errors import SetupError
from t5serve.files.on_ray import Pool, plan_pool
from t5serve.settings import ModelSettings
from tests.files.mishaps import live_through_mishaps
from tests.files.running import OUTPUTS, assert_same_output, read_output, read_rejects, run_job
from tests.support.namespace import UNSHARE, need_namespace, raise_loopback
from tests.support.serving import T5SERVE, wait_until

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("options", "resources", "pool"),
    [
        ({}, {"CPU": 2.0}, Pool(1, 2, 0)),
        ({}, {"CPU": 64.0}, Pool(16, 4, 0)),
        ({"threads": 16}, {"CPU": 40.0}, Pool(2, 16, 0)),
        ({}, {"CPU": 64.0, "GPU": 8.0}, Pool(8, 1, 1)),
        ({"device": "cpu"}, {"CPU": 8.0, "GPU": 8.0}, Pool(2, 4, 0)),
    ],
)
def test_one_model_for_each_gpu_or_group_of_cpus(options, resources, pool):
    assert plan_pool(ModelSettings(**options), resources) == pool


@pytest.mark.parametrize(("options", "message"), [({"device": "cuda"}, "no GPU"), ({"threads": 3}, "Ray has 2")])
def test_what_ray_could_never_place_is_refused(options, message):
    with pytest.raises(SetupError, match=message):
        plan_pool(ModelSettings(**options), {"CPU": 2.0})


def run_on_ray(*arguments):
    """Call a function of this module in a namespace where Ray runs. Returns what it printed."""
    need_namespace()
    # `ray start` needs a token, and makes none.
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex()}
    variables["RAY_worker_niceness"] = "0"  # at Ray's own, a busy machine starves them
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        result = subprocess.run(
            [*UNSHARE, sys.executable, "-m", __name__, *arguments],
            env=os.environ | variables | {"RAY_TMPDIR": folder},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


@pytest.mark.ray
def test_killed_workers_and_a_killed_job_lose_nothing(tiny_bundle, write_jsonl, texts, tmp_path):
    records = [(f"{copy}-{id}", f"{text} {copy}") for copy in range(1000) for id, text in texts.items()]
    records[5] = ("long", "a " * 200)
    records[30_000] = ("half", "\ud83d")
    source = write_jsonl(records)
    options = ["--pooling", "mean", "--max-length", "100"]
    assert run_job(source, "-o", tmp_path / "alone.parquet", "--model", tiny_bundle, *options).status == 3
    printed = run_on_ray("kill_job_and_worker", tmp_path / "ray.parquet", source, tiny_bundle, *options)
    assert "Error: --normalize applies to pooled vectors" in printed
    assert "Going on after" in printed
    assert_same_output(tmp_path / "ray.parquet", read_output(tmp_path / "alone.parquet"))
    assert read_rejects(tmp_path / "ray.parquet") == read_rejects(tmp_path / "alone.parquet")


@pytest.mark.ray
def test_any_mix_of_kills_edits_and_damage_ends_as_a_clean_run(tiny_bundle, tmp_path):
    run_on_ray("have_mishaps", tmp_path, tiny_bundle)
    assert read_output(tmp_path / "out/lived/out")


# The rest runs inside the namespace, where every process is the test's own.


def busy_workers():
    titles = {process: " ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])}
    return [process for process, title in titles.items() if title.startswith("ray::MapWorker") and "submit" in title]


def has_saved(output):
    state = Path(f"{output}.partial/job.json")
    return state.exists() and json.loads(state.read_text())["written"]


def kill_job_and_worker(output, source, bundle, *options):
    os.chdir(Path(bundle).parent)  # Ray's workers start elsewhere
    command = [*T5SERVE, "encode", source, "--output", output, "--model", Path(bundle).name, "--ray", "--threads", "1"]
    assert subprocess.run([*command, "--normalize"]).returncode == 1

    with subprocess.Popen([*command, *options]) as first:
        wait_until(lambda: has_saved(output))
        first.kill()
    assert not Path(output).exists()
    wait_until(lambda: not busy_workers())

    with subprocess.Popen([*command, *options]) as second:
        wait_until(busy_workers)[0].send_signal(signal.SIGKILL)
    assert second.returncode == 3


def have_mishaps(folder, bundle):
    for output_name in OUTPUTS:
        Path(folder, output_name).mkdir()
        flags = ["--ray", "--threads", "2"]
        live_through_mishaps(
            Path(folder, output_name), output_name, ["--model", bundle], 0, num_rounds=2, flags=flags, most_kills=1
        )


if __name__ == "__main__":
    raise_loopback()
    start_ray = ["start", "--head", "--num-cpus", "2", "--include-dashboard", "false", "--disable-usage-stats"]
    subprocess.run([sys.executable, "-m", "ray.scripts.scripts", *start_ray], check=True)
    globals()[sys.argv[1]](*sys.argv[2:])
