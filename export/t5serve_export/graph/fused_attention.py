"""What `attention.attend` becomes in the graph: onnxruntime's fused attention, once for each tile of queries.

torch cannot trace an onnxruntime operator inside a loop, so the loop over tiles is written here in ONNX's own
text form. `attention.attend` is the definition, and the tests hold the two equal.
"""

import onnx.parser
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor

ATTEND = """
<domain: "t5serve", opset_import: ["": 23, "com.microsoft": 1]>
Attend <num_heads, scale> (queries, keys, values, strip, key_mask) => (context) {
    last_axis = Constant <value_ints = [3]> ()
    middle_axes = Constant <value_ints = [1, 2]> ()
    tile_size = Shape <start = 2, end = 3> (queries)
    num_keys = Shape <start = 2, end = 3> (keys)
    strip_width = Shape <start = 3, end = 4> (strip)
    mask = Unsqueeze (key_mask, middle_axes)

    last_end, context = Scan (strip_width, queries) <
        num_scan_inputs = 1,
        body = tile (int64[1] end, tile_queries) => (int64[1] next_end, tile_context) {
            start = Sub (end, num_keys)
            columns = Slice (strip, start, end, last_axis)
            bias = Add (columns, mask)
            tile_context = com.microsoft.MultiHeadAttention <num_heads: int = @num_heads, scale: float = @scale>
                (tile_queries, keys, values, "", "", bias)
            next_end = Sub (end, tile_size)
        }
    >
}
"""


def call_fused(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, key_mask: Tensor, scale: float) -> Tensor:
    """Trace a call of the function above."""
    return torch.onnx.ops.symbolic(
        "t5serve::Attend",
        (queries, keys, values, bias, key_mask),
        {"num_heads": keys.shape[1], "scale": scale},
        dtype=queries.dtype,
        shape=queries.shape,
        version=1,
    )


def inline_attention(model: ir.Model) -> None:
    function = ir.serde.deserialize_function(onnx.parser.parse_function(ATTEND))
    model.functions[function.identifier()] = function
    InlinePass()(model)
    model.opset_imports.pop("t5serve", None)
