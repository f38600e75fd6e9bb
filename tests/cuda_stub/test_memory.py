"""With the sizes of T5-XXL's layers, in bf16, on 32 texts of 512 tokens."""

import shutil

import pytest

from t5serve.runtime.cuda import batch_tokens, bytes_per_token
from tests.cuda_stub import model_scenarios
from tests.cuda_stub.bundles import XXL, write_bundle
from tests.cuda_stub.device import is_work
from tests.cuda_stub.process import run_on

pytestmark = pytest.mark.cuda_stub

GIB = 2**30
LAYER_BYTES = 2 * XXL.d_model * (4 * XXL.attention_width + 3 * XXL.d_ff)


@pytest.fixture(scope="module")
def by_layers(tmp_path_factory):
    footprints = {}
    for num_layers in (1, 3):
        folder = tmp_path_factory.mktemp("xxl")
        write_bundle(folder, XXL.model_copy(update={"num_layers": num_layers}), "bf16")
        footprints[num_layers] = run_on("A100", model_scenarios.footprint, folder, 32, 512)
        shutil.rmtree(folder)
    return footprints


def test_a_batch_takes_at_most_3_gib_whatever_the_number_of_layers(by_layers):
    assert by_layers[3].batch.peak_allocation() == by_layers[1].batch.peak_allocation() <= 3 * GIB


def test_little_goes_up_and_only_the_pooled_vectors_come_down(by_layers):
    batch = by_layers[3].batch

    assert batch.size("upload") < 1_000_000
    assert batch.size("download") == 32 * XXL.d_model * 4
    assert batch.waits_between_kernels() == []
    assert batch.launches("attention_kernel_batched") == 3


@pytest.mark.parametrize(("batch", "launches"), [("batch", 19), ("uneven_batch", 21), ("masked_batch", 21)])
def test_a_layers_launches(by_layers, batch, launches):
    one, three = (sum(map(is_work, getattr(by_layers[num_layers], batch).events)) for num_layers in (1, 3))

    assert (three - one) / 2 == launches


def test_the_bias_is_built_once_for_all_layers(by_layers):
    one, three = by_layers[1].batch, by_layers[3].batch

    assert three.launches("OP_Sub") == one.launches("OP_Sub") == 1  # key positions minus query positions
    assert three.size("copy") == one.size("copy")


def test_the_gpu_holds_the_weights_once_and_the_host_lets_them_go(by_layers):
    footprint = by_layers[3]

    assert footprint.weights == pytest.approx(3 * LAYER_BYTES, rel=0.01)
    assert footprint.host_after < 0.2 * footprint.weights
    assert footprint.host_peak < 3.2 * footprint.weights


def test_the_default_batch_follows_what_a_batch_takes(by_layers):
    assert 32 * 512 * bytes_per_token(XXL, 2) == pytest.approx(by_layers[3].batch.peak_allocation(), rel=0.2)
    # What 24 layers leave of an A100, of a T4, and of a GPU that they all but fill.
    assert [batch_tokens(XXL, 2, spare * GIB) for spare in (31, 6, 0.1)] == [16384, 8192, 512]
