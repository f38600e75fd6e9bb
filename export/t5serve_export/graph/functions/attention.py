"""Attention with a relative position bias."""

from dataclasses import dataclass

from onnx import FunctionProto

from t5serve_export.graph.functions.parser import parse

# Read as three times as many rows, with no copy, token t has its query in row 3t, and its key and value in the next.
UNMERGE = """
    thirds_shape = Constant <value_ints = [0, 3, -1]> ()
    by_third = Reshape (queries, thirds_shape)
    thirds = Flatten <axis = 2> (by_third)
    one = Constant <value_int = 1> ()
    three = Constant <value_int = 3> ()
    query_thirds = Mul (query_rows, three)
    key_starts = Mul (key_rows, three)
    key_thirds = Add (key_starts, one)
    value_thirds = Add (key_thirds, one)
"""


@dataclass(frozen=True)
class RelativeAttention:
    """`attend_packed`, on a padded batch.

    In a plain batch all layers have one bias, no head is masked, and the queries fit into one tile. Its bias is built
    once: those steps are the same in every layer, so onnxruntime merges them at load. In any other batch each layer
    builds the bias of one tile at a time, so memory is linear in a text's length.

    On CUDA, the standard `Attention` of opset 24 is a fused kernel for any number of queries, and takes one bias
    for all texts. Given `num_keys` it launches more kernels, which prompts of one fixed length are spared. The bias
    is gathered, not sliced: a slice's bounds would make the host wait for the device.
    """

    num_heads: int
    merged: bool = False  # `queries` has each token's query, key and value side by side, and the others are absent

    def define(self, arithmetic: int) -> FunctionProto:
        signature = """<layer, scale> (
            queries, keys, values,
            query_starts, first_positions, num_keys, key_rows, key_positions, bias_tables, bucket_lookup, head_mask,
            query_rows, query_positions, token_slots, plain_positions, is_plain, has_pads,
            num_live_rows, read_rows
        ) => (context)"""
        steps = ""
        queries, keys, values = "queries", "keys", "values"
        query_rows, key_rows, value_rows = "query_rows", "key_rows", "key_rows"
        if self.merged:
            steps = UNMERGE
            queries = keys = values = "thirds"
            query_rows, key_rows, value_rows = "query_thirds", "key_thirds", "value_thirds"
        attention = (
            f"Attention <q_num_heads = {self.num_heads}, kv_num_heads = {self.num_heads}, scale: float = @scale>"
        )

        steps += f"""
            first_layer = Constant <value_int = 0> ()
            {_bias_by_relative_position("shared", "first_layer", arithmetic)}
            {_bias_of_tile("shared", "plain_positions")}
            tile_axis = Constant <value_ints = [0]> ()

            padded_keys = Gather ({keys}, {key_rows})
            padded_values = Gather ({values}, {value_rows})
            context = If (is_plain) <
                then_branch = plain () => (plain_context) {{
                    only_tile = Gather ({queries}, {query_rows})
                    padded_queries = Squeeze (only_tile, tile_axis)
                    padded_context = If (has_pads) <
                        then_branch = padded () => (of_own_keys) {{
                            of_own_keys = {attention}
                                (padded_queries, padded_keys, padded_values, shared_bias, "", "", num_keys)
                        }},
                        else_branch = full () => (of_all_keys) {{
                            of_all_keys = {attention} (padded_queries, padded_keys, padded_values, shared_bias)
                        }}
                    >
                    plain_slots = Flatten <axis = 2> (padded_context)
                    plain_context = Gather (plain_slots, token_slots)
                }},
                else_branch = general () => (general_context) {{
                    layer = Constant <value_int: int = @layer> ()
                    {_bias_by_relative_position("own", "layer", arithmetic)}

                    wide_factors = Gather (head_mask, layer)
                    narrow_factors = Cast <to = {arithmetic}> (wide_factors)
                    query_and_d_kv_axes = Constant <value_ints = [1, 3]> ()
                    factors = Unsqueeze (narrow_factors, query_and_d_kv_axes)

                    tiles = Scan ({query_rows}, query_positions) <
                        num_scan_inputs = 2,
                        body = tile (rows, positions) => (masked) {{
                            tile_queries = Gather ({queries}, rows)
                            {_bias_of_tile("own", "positions")}
                            attended = {attention}
                                (tile_queries, padded_keys, padded_values, own_bias, "", "", num_keys)
                            split_shape = Constant <value_ints = [0, 0, {self.num_heads}, -1]> ()
                            split = Reshape (attended, split_shape)
                            masked = Mul (split, factors)
                        }}
                    >
                    slots = Flatten <axis = 3> (tiles)
                    general_context = Gather (slots, token_slots)
                }}
            >
        """
        return parse(self, signature, steps)


def _bias_by_relative_position(name: str, layer: str, arithmetic: int) -> str:
    return f"""
        {name}_wide_table = Gather (bias_tables, {layer})
        {name}_table = Cast <to = {arithmetic}> ({name}_wide_table)
        {name}_by_relative_position = Gather <axis = 1> ({name}_table, bucket_lookup)
    """


def _bias_of_tile(name: str, query_positions: str) -> str:
    """The steps that gather one tile's bias: [texts or 1, heads, queries, keys]."""
    return f"""
        {name}_relative_positions = Sub (key_positions, {query_positions})
        {name}_by_head = Gather <axis = 1> ({name}_by_relative_position, {name}_relative_positions)
        {name}_bias = Transpose <perm = [1, 0, 2, 3]> ({name}_by_head)
    """
