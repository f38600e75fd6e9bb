"""The operators that read and edit inner tensors."""

from dataclasses import dataclass

from onnx import FunctionProto, TensorProto

from t5serve_export.graph.functions.linear import HEADROOM
from t5serve_export.graph.functions.parser import FLOAT, parse


@dataclass(frozen=True)
class Site:
    """`edit_and_take_rows`. With `norm`, it also renews the edited rows of the tensor's RMSNorm.

    With no rows, a GPU launches no kernel for it. ScatterND works in place there, provided that the graph declares
    one shape for its input and its output. ScatterElements would copy the tensor.
    """

    narrow: bool = False  # the tensor has the type of the arithmetic
    shrunk: bool = False  # by HEADROOM, in fp16. Edits and taps have the true scale all the same.
    norm: bool = False

    def define(self, arithmetic: int) -> FunctionProto:
        steps = [
            "stored_sources = Gather (tensor, source_rows)",
            f"sources = Cast <to = {FLOAT}> (stored_sources)",
            "own_scales = Gather (scales, choices)",
            "own_shifts = Gather (shifts, choices)",
            "kept = Mul (sources, own_scales)",
        ]
        shifts, tapped = "own_shifts", "wide"
        is_shrunk = self.shrunk and arithmetic == TensorProto.FLOAT16
        if is_shrunk:
            steps.append(f"headroom = Constant <value_float = {float(HEADROOM)}> ()")
            steps.append("shrunk_shifts = Div (own_shifts, headroom)")
            shifts, tapped = "shrunk_shifts", "restored"
        steps += [
            f"results = Add (kept, {shifts})",
            f"stored_results = Cast <to = {arithmetic if self.narrow else FLOAT}> (results)",
            "column_axis = Constant <value_ints = [1]> ()",
            "indices = Unsqueeze (edited_rows, column_axis)",
            "edited = ScatterND (tensor, indices, stored_results)",
            "taken = Gather (edited, rows)",
            f"wide = Cast <to = {FLOAT}> (taken)",
        ]
        if is_shrunk:
            steps.append("restored = Mul (wide, headroom)")
        outputs = f"edited, {tapped}"
        if self.norm:
            steps.append("normed_results = RMSNormalization <epsilon: float = @epsilon> (results, norm_weight)")
            steps.append("renewed = ScatterND (normed, indices, normed_results)")
            outputs += ", renewed"
        signature = f"""<epsilon> (
            tensor, rows, normed, norm_weight, edited_rows, source_rows, choices, scales, shifts
        ) => ({outputs})"""
        return parse(self, signature, "\n".join(steps))


@dataclass(frozen=True)
class TakeThirds:
    """The taps of the merged queries, keys and values. On a CPU, its six stock steps would add 2% to a short text."""

    width: int  # of a third

    def define(self, arithmetic: int) -> FunctionProto:
        steps = "columns = Constant <value_ints = [1]> ()"
        for index, name in enumerate(("queries", "keys", "values")):
            steps += f"""
                {name}_start = Constant <value_ints = [{index * self.width}]> ()
                {name}_stop = Constant <value_ints = [{(index + 1) * self.width}]> ()
                {name}_whole = Gather (merged, {name}_rows)
                {name}_narrow = Slice ({name}_whole, {name}_start, {name}_stop, columns)
                {name} = Cast <to = {FLOAT}> ({name}_narrow)
            """
        return parse(self, "(merged, queries_rows, keys_rows, values_rows) => (queries, keys, values)", steps)
