"""Make an ONNX function from the text of its body."""

import onnx.parser
from onnx import FunctionProto, TensorProto

DOMAIN = "t5serve"
OPSETS = {"": 24, "com.microsoft": 1}  # the standard operators, and onnxruntime's own
FLOAT: int = TensorProto.FLOAT


def overload(function: object) -> str:
    """The name of a function's variant, such as "bias_relu"."""
    words = []
    for name, value in vars(function).items():
        if value is True:
            words.append(name)
        elif value:
            words.append(str(value))
    return "_".join(words)


def parse(function: object, signature: str, body: str) -> FunctionProto:
    opsets = ", ".join(f'"{domain}": {version}' for domain, version in OPSETS.items())
    header = f'<domain: "{DOMAIN}", overload: "{overload(function)}", opset_import: [{opsets}]>'
    return onnx.parser.parse_function(f"{header}\n{type(function).__name__} {signature} {{\n{body}\n}}")
