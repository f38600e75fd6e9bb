"""The graph's own operators, as ONNX functions with bodies of stock operators.

onnxruntime runs the native kernel of a function's name if one is registered, and the body otherwise: on a GPU, and
on a CPU where the kernels were not built. A body cannot branch, so each form of a function is an overload of its own.

`arithmetic` is the ONNX type of the matrix multiplications and of attention. The residual stream and the norms are
float32 in any case. `num_live_rows`, `read_rows` and `read_columns` let a native kernel skip what nothing reads.
Bodies ignore them.
"""

from t5serve_export.graph.functions.attention import RelativeAttention
from t5serve_export.graph.functions.linear import Linear
from t5serve_export.graph.functions.parser import DOMAIN, FLOAT, OPSETS, overload
from t5serve_export.graph.functions.taps import Site, TakeThirds

__all__ = ["DOMAIN", "FLOAT", "OPSETS", "Function", "Linear", "RelativeAttention", "Site", "TakeThirds", "overload"]

Function = Linear | RelativeAttention | Site | TakeThirds
