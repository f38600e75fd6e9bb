"""Estimate what a request will cost, in work and in bytes, before either is spent.

Work is counted in tokens: one is what the encoder's matrix multiplications cost for one token. Admission and
scheduling both go by it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from t5serve.bundle.manifest import Architecture
from t5serve.engine.text.tokenizer import Tokens
from t5serve_client.errors import Remedy

# Planning calls this with the bytes that it is about to hold. It may raise, which stops the planning.
Reserve = Callable[[int], None]

# numpy makes one value of a reply, such as an attention weight, in the time of this many of the graph's operations.
# The figure is for a CPU with wide vectors: one that is too low lets batches run longer than they are meant to.
FLOPS_PER_HOST_VALUE = 800
ARRAY_BYTES_PER_TOKEN = 32  # its id, offsets and segment
BYTES_PER_TASK = 1000  # its objects
BYTES_PER_TARGET_TOKEN = 32  # its id and name
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
FEWER_TEXTS = "send fewer or shorter texts"


@dataclass(kw_only=True)
class MemoryEstimate:
    """The most that a request's results will hold, and the memory that making them takes."""

    num_values: int = 0  # in the results' tensors
    dtype: str = "float32"
    inputs: Sequence[Tokens] = ()  # whose tokens, ids and offsets the results list
    num_target_tokens: int = 0
    num_top_tokens: int = 0  # the decoder's likeliest, which grow as a tensor does
    working_bytes: int = 0  # activations and KV caches, while it runs
    remedies: Sequence[str | Remedy] = (FEWER_TEXTS,)  # the ways to smaller results

    def result_bytes(self, bytes_per_value: int | None = None) -> int:
        """The size of the tensors and the top tokens. By default, a value takes the bytes of its dtype."""
        tensor_bytes = self.num_values * (bytes_per_value or DTYPE_BYTES[self.dtype])
        return tensor_bytes + self.num_top_tokens * BYTES_PER_TARGET_TOKEN


class WorkModel:
    """Estimates the work of each kind of step from the model's sizes."""

    def __init__(self, encoder: Architecture) -> None:
        self._flops_per_token = 2 * encoder.num_layer_weights(num_projections=4)
        self._attention_per_pair = _attention_flops(encoder, 1, 1) / self._flops_per_token

    def encoder(self, length: int) -> float:
        return length + self._attention_per_pair * length**2

    def decoder(self, arch: Architecture, num_tokens: int, num_keys: int) -> float:
        """The work of reading `num_tokens`. `num_keys` counts the source's keys and the target's."""
        per_token = 2 * arch.num_layer_weights(num_projections=6) + 2 * arch.d_model * arch.vocab_size
        return (num_tokens * per_token + _attention_flops(arch, num_tokens, num_keys)) / self._flops_per_token

    def cross_keys_and_values(self, arch: Architecture, source_length: int) -> float:
        return source_length * arch.num_layers * 4 * arch.d_model * arch.attention_width / self._flops_per_token

    def host(self, num_values: int) -> float:
        return num_values * FLOPS_PER_HOST_VALUE / self._flops_per_token


def _attention_flops(arch: Architecture, num_queries: int, num_keys: int) -> int:
    return 4 * arch.num_layers * arch.attention_width * num_queries * num_keys
