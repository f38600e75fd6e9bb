"""Work out the memory that a checkpoint will need in each precision, before the export's minutes are spent."""

import math
from typing import NamedTuple

from t5serve.bundle.manifest import Precision
from t5serve.bundle.memory import gigabytes, memory_limit
from t5serve.errors import SetupError
from t5serve.runtime.kernels import usable_kernels
from t5serve_export.checkpoint.loader import Checkpoint
from t5serve_export.checkpoint.state_dict import StackName
from t5serve_export.checkpoint.weights import stack_tensors, stack_weights
from t5serve_export.graph.weights import narrow
from t5serve_export.progress import note

BESIDE_WEIGHTS = 300_000_000  # bytes for Python, onnxruntime, the tokenizer and a batch
SAMPLE = "layers.0.attention.query.weight"


class MemoryNeed(NamedTuple):
    """A server's memory in bytes. A cached bundle's weights are mapped, so only the private part must fit."""

    weights: float
    private: float

    @property
    def total(self) -> float:
        return self.weights + self.private


def check_memory(checkpoint: Checkpoint, precision: Precision, *, for_this_machine: bool) -> None:
    """Refuse a model that this machine could not serve, and warn of one that it would serve slowly."""
    needs = memory_needs(checkpoint)
    need = needs[precision]
    limit = memory_limit()
    if need.total <= limit:
        return

    smaller: list[Precision] = ["bf16", "int8"]
    fitting = [
        f"--precision {other} ({gigabytes(needs[other].total)})" for other in smaller if needs[other].total <= limit
    ]
    if fitting:
        remedy = f"Use {' or '.join(fitting)}."
    else:
        remedy = f"No precision fits: the smallest, int8, needs {gigabytes(needs['int8'].total)}."
    shortage = (
        f"In {precision} this model needs {gigabytes(need.total)} of memory, "
        f"and this process may use {gigabytes(limit)}. {remedy}"
    )
    if not for_this_machine:
        note(f"{shortage} The export goes on, since its --output may be for another machine.")
    elif need.private <= limit:
        note(f"{shortage} The export goes on, but on a CPU each batch will read the weights from disk.")
    else:
        raise SetupError(shortage)


def memory_needs(checkpoint: Checkpoint) -> dict[Precision, MemoryNeed]:
    stacks: list[StackName] = ["encoder", "decoder"] if checkpoint.decoding else ["encoder"]
    num_in_tables = num_in_layers = 0
    for stack in stacks:
        for name, tensor in stack_tensors(checkpoint, stack).items():
            if name.startswith("embedding."):
                num_in_tables += math.prod(tensor.shape)
            else:
                num_in_layers += math.prod(tensor.shape)
    num_weights = num_in_tables + num_in_layers

    # fp32 keeps a tensor in 16 bits if they hold it exactly. They never hold one that was dequantized.
    exact_bytes = narrow(stack_weights(checkpoint, "encoder")[SAMPLE], "fp32").element_size()
    stored: dict[Precision, float] = {
        "fp32": exact_bytes * num_weights,
        "bf16": 2 * num_weights,
        "fp16": 2 * num_weights,
        "int8": exact_bytes * num_in_tables + 1.02 * num_in_layers,
    }
    unpacked = 0 if usable_kernels() else 4 * num_in_layers  # stock operators make a copy in fp32
    return {precision: MemoryNeed(size, unpacked + BESIDE_WEIGHTS) for precision, size in stored.items()}
