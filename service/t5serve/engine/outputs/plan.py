"""The plan for a request to /encode, and the description of one output."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from t5serve.engine.indices import select
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.attention import HeadSelection
from t5serve.engine.outputs.tensors import Shapes, Tensors
from t5serve.engine.requests import EncodeRequest
from t5serve.engine.tasks.interventions import read_bias_override, read_bias_scale
from t5serve.engine.text.spans import spans_by_text
from t5serve.engine.text.tokenizer import Tokens
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Activations, Floats, Integers, Mask, Rows


@dataclass(frozen=True)
class InputText:
    """One input of the request."""

    index: int
    tokens: Tokens
    key_mask: Mask | None  # None if every token can be attended to
    head_mask: Floats | None


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """How one output of one text is made."""

    shapes: Shapes  # of the fields that it adds to the result
    make: Callable[[Activations, Tensors], None]
    taps: Collection[str] = ()  # the graph's tensors that it reads
    mean_rows: Rows | None = None  # rows of the encoding that the device averages for it, as the tap `mean`
    reads_pads: bool = False
    num_intermediate_values: int = 0  # the numbers that `make` goes through, beside those that it writes


class EncodePlan:
    """The options that all texts of a request share, checked against the model."""

    def __init__(self, model: LoadedBundle, request: EncodeRequest, outputs: Sequence["OutputPlanner"]) -> None:
        self.model = model
        self.request = request
        self.outputs = outputs
        self.prompt = model.reader.prompt(request)
        self.pooler = model.poolers[request.pooling or "model"]
        self.spans = None if request.spans is None else spans_by_text(request)
        self.learned_bias = model.bias_tables.get("encoder")
        self.bias_scale = None if request.bias_scale is None else read_bias_scale(request, model.arch)
        self.bias_override = read_bias_override(request.bias_override, model) if request.bias_override else None

    @cached_property
    def selection(self) -> HeadSelection:
        return HeadSelection(self.request, self.model.arch, self.learned_bias, self.bias_override)

    @cached_property
    def hidden_state_taps(self) -> list[str]:
        # transformers' last hidden state comes after the final norm: it is the encoding.
        taps = [f"hidden_states.{layer}" for layer in range(self.model.arch.num_layers)] + ["encoding"]
        asked = self.request.output_hidden_states
        indices = select(None if isinstance(asked, bool) else asked, len(taps), "output_hidden_states")
        return [taps[index] for index in indices]

    @cached_property
    def num_unpooled_tokens(self) -> int:
        """The prompt's tokens, if the checkpoint leaves its prompt out of the pooling."""
        if self.prompt and not self.pooler.sentence.pool_prompt:
            return self.model.tokenizer.prompt_length(self.prompt)
        return 0


OutputPlanner = Callable[[EncodePlan, InputText], OutputSpec]


def real_rows(text: InputText, param: str) -> Integers:
    """The positions that are not pads, for an output that averages over them."""
    rows = text.tokens.real_rows
    if len(rows) == 0:
        cause = f"has an attention_mask with no ones, so {param} has no token to read."
        raise RequestError("invalid_value", cause, "give it at least one 1", param="attention_mask", index=text.index)
    return rows
