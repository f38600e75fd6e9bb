"""The outputs of /encode that are made for each selected layer and head."""

import numpy as np

from t5serve.engine.indices import check_positions
from t5serve.engine.outputs.attention import TappedAttention
from t5serve.engine.outputs.plan import EncodePlan, InputText, OutputSpec, real_rows
from t5serve.engine.outputs.statistics import write_head_statistics
from t5serve.engine.outputs.tensors import Tensors
from t5serve.runtime.arrays import Activations, Integers


def attentions(plan: EncodePlan, text: InputText) -> OutputSpec:
    selection = plan.selection
    length = len(text.tokens.ids)
    positions = _query_positions(plan, text)

    def make(activations: Activations, tensors: Tensors) -> None:
        selection.write_attentions(tensors, "attentions", _attention(plan, text, activations), positions)

    return OutputSpec(
        shapes={"attentions": (*selection.shape, len(positions), length)},
        make=make,
        taps=selection.taps(["queries", "keys"]),
        reads_pads=True,
        num_intermediate_values=selection.num_distinct * length * plan.model.arch.d_kv,
    )


def position_bias(plan: EncodePlan, text: InputText) -> OutputSpec:
    selection = plan.selection
    length = len(text.tokens.ids)
    positions = _query_positions(plan, text)

    def make(activations: Activations, tensors: Tensors) -> None:
        selection.write_position_bias(tensors, length, positions)

    return OutputSpec(shapes={"position_bias": (*selection.bias_shape, len(positions), length)}, make=make)


def queries_keys_and_values(plan: EncodePlan, text: InputText) -> OutputSpec:
    return _split_by_head(plan, text, ["queries", "keys", "values"])


def head_outputs(plan: EncodePlan, text: InputText) -> OutputSpec:
    return _split_by_head(plan, text, ["head_outputs"])


def _split_by_head(plan: EncodePlan, text: InputText, kinds: list[str]) -> OutputSpec:
    selection = plan.selection

    def make(activations: Activations, tensors: Tensors) -> None:
        for kind in kinds:
            selection.write_by_head(tensors, kind, activations)

    shape = (*selection.shape, len(text.tokens.ids), plan.model.arch.d_kv)
    return OutputSpec(shapes=dict.fromkeys(kinds, shape), make=make, taps=selection.taps(kinds), reads_pads=True)


def head_statistics(plan: EncodePlan, text: InputText) -> OutputSpec:
    selection = plan.selection
    arch = plan.model.arch
    shapes: dict[str, tuple[int, ...]] = {"head_entropy": selection.shape, "head_distance": selection.shape}
    if selection.learned_bias is not None:
        shapes["head_buckets"] = (*selection.shape, arch.num_buckets)

    query_positions = real_rows(text, "output_head_stats")

    def make(activations: Activations, tensors: Tensors) -> None:
        write_head_statistics(tensors, selection, _attention(plan, text, activations), query_positions)

    num_keys = len(text.tokens.ids) if text.key_mask is None else int(query_positions[-1]) + 1
    num_intermediate_values = selection.num_distinct * num_keys * (2 * num_keys + arch.d_kv)
    taps = selection.taps(["queries", "keys"])
    return OutputSpec(shapes=shapes, make=make, taps=taps, num_intermediate_values=num_intermediate_values)


def _attention(plan: EncodePlan, text: InputText, activations: Activations) -> TappedAttention:
    return TappedAttention(activations, key_mask=text.key_mask, bias_scale=plan.bias_scale, head_mask=text.head_mask)


def _query_positions(plan: EncodePlan, text: InputText) -> Integers:
    length = len(text.tokens.ids)
    asked = plan.request.query_positions
    if asked is None:
        return np.arange(length)
    check_positions(asked, length, "query_positions", text.index)
    return np.array(asked, np.int64) % length
