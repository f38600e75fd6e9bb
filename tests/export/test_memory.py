"""A model that would not fit in memory is refused or warned of before the work, with the precision that would."""

import math
import resource
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import transformers as hf

from t5serve.bundle import cache
from t5serve.bundle.folder import ENCODER, Bundle
from t5serve.bundle.memory import cgroup_limits, memory_limit
from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from t5serve_export import memory
from t5serve_export.checkpoint.tensor_files import LazyTensor
from tests.export.helpers import open_checkpoint
from tests.support.checkpoints import save_t5

XXL = {"vocab_size": 32128, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


@pytest.fixture(autouse=True)
def with_native_kernels(monkeypatch):
    monkeypatch.setattr(memory, "usable_kernels", lambda: ["some"])


def xxl_like(checkpoint, sample):
    """T5-XXL's shapes. Whichever tensor is read gives the sample."""
    config = hf.T5Config(**XXL, feed_forward_proj="gated-gelu")
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in hf.T5EncoderModel(config).state_dict().items()}
    tensors = {name: LazyTensor(shape, lambda: sample) for name, shape in shapes.items()}
    return replace(checkpoint, architecture=checkpoint.family.encoder.read(config.to_dict()), tensors=tensors)


def test_a_quantized_xxl_on_16_gigabytes(tiny_checkpoint, monkeypatch, capsys):
    dequantized = xxl_like(open_checkpoint(tiny_checkpoint), torch.tensor([math.pi]))
    in_16_bits = xxl_like(open_checkpoint(tiny_checkpoint), torch.tensor([math.pi]).half())
    monkeypatch.setattr(memory, "memory_limit", lambda: 16e9)

    memory.check_memory(dequantized, "bf16", for_this_machine=True)
    memory.check_memory(in_16_bits, "fp32", for_this_machine=True)
    assert "memory" not in capsys.readouterr().err
    memory.check_memory(dequantized, "fp32", for_this_machine=True)
    assert capsys.readouterr().err == (
        "  Note: In fp32 this model needs 19.3 GB of memory, and this process may use 16.0 GB. "
        "Use --precision bf16 (9.8 GB) or --precision int8 (5.5 GB). "
        "The export goes on, but on a CPU each batch will read the weights from disk.\n"
    )
    monkeypatch.setattr(memory, "usable_kernels", list)
    with pytest.raises(SetupError, match="No precision fits"):
        memory.check_memory(in_16_bits, "fp32", for_this_machine=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_the_estimate_is_near_the_size_of_the_weights(bundle_of, tmp_path, precision):
    folder = save_t5(tmp_path, d_model=256, d_kv=64, num_heads=4, d_ff=512, num_layers=1)
    estimate = memory.memory_needs(open_checkpoint(folder))[precision].weights
    size = (bundle_of(folder, precision=precision) / ENCODER.weights).stat().st_size
    assert estimate == pytest.approx(size, rel=0.03)


def test_only_an_export_for_this_machine_is_refused(
    tiny_checkpoint, tmp_path, monkeypatch, capsys, exporter_in_process
):
    monkeypatch.setattr(memory, "memory_limit", lambda: 1e8)
    source = ExportOptions(model=str(tiny_checkpoint))
    with pytest.raises(SetupError, match=r"this process may use 0\.1 GB"):
        cache.find_bundle(source, tmp_path / "cache")
    assert "Writing" not in capsys.readouterr().err

    cache.export(source, tmp_path / "bundle")
    assert "may be for another machine" in capsys.readouterr().err


def test_only_a_copy_of_the_weights_must_fit_in_memory(tiny_bundle, monkeypatch):
    monkeypatch.setattr("t5serve.bundle.memory.cgroup_limits", lambda *_: [1000])
    replace(Bundle.open(tiny_bundle), mapped=True).read_weights(ENCODER.weights)
    with pytest.raises(SetupError, match="smaller --precision"):
        Bundle.open(tiny_bundle).read_weights(ENCODER.weights)


def test_a_mapped_data_set_takes_no_room(tiny_bundle, tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(bytes(100_000_000))
    data = np.memmap(tmp_path / "data", mode="r")
    assert not data.any()
    limit = psutil.Process().memory_info().rss - data.size // 2
    monkeypatch.setattr("t5serve.bundle.memory.cgroup_limits", lambda *_: [limit])
    Bundle.open(tiny_bundle).read_weights(ENCODER.weights)


def test_a_ulimit_on_the_address_space_counts_mapped_weights_too(tiny_bundle, monkeypatch):
    limits = {resource.RLIMIT_AS: 12345, resource.RLIMIT_DATA: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind], resource.RLIM_INFINITY))
    assert memory_limit() == 12345
    with pytest.raises(SetupError, match="smaller --precision"):
        replace(Bundle.open(tiny_bundle), mapped=True).read_weights(ENCODER.weights)


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/\n", {"memory.max": "100\n"}, [100]),
        ("0::/job/step\n", {"job/step/memory.max": "max\n", "job/memory.max": "200\n"}, [200]),
        ("5:cpu:/\n4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "300\n"}, [300]),
    ],
    ids=["a container", "a cluster's job", "a container in cgroup v1"],
)
def test_a_control_groups_limit_is_found(tmp_path, membership, files, limits):
    (tmp_path / "cgroup").write_text(membership)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cgroup_limits(tmp_path / "cgroup", tmp_path) == limits
