"""The native `Site`, and its stock body, against `edit_and_take_rows`."""

import numpy as np
import pytest
import torch
from onnx import helper

from t5serve_export.graph import functions
from t5serve_export.model.packed import Edits, edit_and_take_rows
from tests.runtime.operators import on_each_build, on_each_build_and_stock, open_nodes

EPSILON = 1e-6


def site_inputs(width, num_edits):
    """Row 0 is both edited and another's source."""
    generator = np.random.default_rng(width)

    def floats(*shape):
        return generator.standard_normal(shape, np.float32)

    return {
        "tensor": floats(9, width),
        "rows": np.array([8, 0, 5, 0]),
        "normed": floats(9, width),
        "norm_weight": floats(width),
        "edited_rows": np.array([0, 5, 8])[:num_edits],
        "source_rows": np.array([0, 0, 8])[:num_edits],
        "choices": np.array([1, 0, 1])[:num_edits],
        "scales": floats(2, width),
        "shifts": floats(2, width),
    }


def run_site(kernels, inputs):
    """It works in place, which it could not on a graph's own inputs and outputs. So those pass through a Max."""
    site = functions.Site(norm=True)
    outputs = ["edited", "tapped", "renewed"]
    nodes = [helper.make_node("Max", [name, name], [f"inner_{name}"]) for name in inputs]
    inner = [[f"inner_{name}" for name in names] for names in (inputs, outputs)]
    attributes = {"domain": functions.DOMAIN, "overload": functions.overload(site), "epsilon": EPSILON}
    nodes.append(helper.make_node("Site", *inner, **attributes))
    nodes += [helper.make_node("Max", [f"inner_{name}"] * 2, [name]) for name in outputs]
    return open_nodes(kernels, site, nodes, inputs, outputs)(inputs)


@on_each_build_and_stock
@pytest.mark.parametrize("width", [1, 16, 37])
@pytest.mark.parametrize("num_edits", [0, 3])
def test_it_edits_taps_and_renews_the_norm(kernels, width, num_edits):
    inputs = site_inputs(width, num_edits)
    given = {name: torch.tensor(array) for name, array in inputs.items()}
    edits = Edits(*[given[name] for name in Edits._fields])
    edited, tapped = edit_and_take_rows(given["tensor"], edits, given["rows"])
    renewed = given["normed"]
    renewed[edits.edited_rows] = torch.rms_norm(edited[edits.edited_rows], [width], given["norm_weight"], EPSILON)

    for ours, theirs in zip(run_site(kernels, inputs), (edited, tapped, renewed), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5)


@on_each_build
@pytest.mark.parametrize(("name", "limit"), [("rows", 9), ("edited_rows", 9), ("source_rows", 9), ("choices", 2)])
def test_a_row_out_of_range_is_refused(kernels, name, limit):
    for row in (-1, limit):
        inputs = site_inputs(16, 3)
        inputs[name][-1] = row
        with pytest.raises(Exception, match="a row is out of range"):
            run_site(kernels, inputs)
