"""`TextEncoder`: a torch module that replaces a T5 encoder, and has a server or a `Model` do the work."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from typing_extensions import Self

from t5serve_client.client import Client
from t5serve_client.errors import Error, brief
from t5serve_client.methods import Methods
from t5serve_client.pipelines import check_calling_pipeline
from t5serve_client.results import EncodeResult

SIZES = ("d_model", "d_kv", "d_ff", "num_layers", "num_heads", "vocab_size")
WIRE_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}  # any other travels as float32


class Prompt(NamedTuple):
    """One row of a batch, and the key of its cached encoding."""

    input_ids: tuple[int, ...]
    attention_mask: tuple[int, ...] | None
    wire_dtype: str


class Placement(torch.nn.Module):
    """Moves a tensor to its own device and dtype. `.to()` and offloading act on its parameters, as on a layer's."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1, dtype=dtype, device=device), requires_grad=False)
        # sd-scripts logs the dtype of a text encoder's third parameter.
        self.second = torch.nn.Parameter(self.weight.clone(), requires_grad=False)
        self.third = torch.nn.Parameter(self.weight.clone(), requires_grad=False)

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.weight)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, but not to fp8: that type is for storing weights, and no denoiser takes it as input."""

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            return converted.to(tensor.dtype) if converted.element_size() == 1 else converted

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self


class TextEncoder(PreTrainedModel):
    """Replaces a `T5EncoderModel` or a `UMT5EncoderModel`. `model` is a `Client`, a `Model` or a URL.

    `dtype` and `device` are those of the outputs. With `padding="zeroed"`, the rows that a mask hides are zeros, and
    cost nothing. The encodings of the last `cache_size` distinct prompts are kept on the host. If the server's weights
    change, a call raises `wrong_model`. It is a `PreTrainedModel` because diffusers accepts no other module.
    """

    def __init__(
        self,
        model: Methods | str,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        *,
        padding: Literal["masked", "zeroed"] = "masked",
        cache_size: int = 8,
    ) -> None:
        _check_arguments(dtype, padding, cache_size)
        backend = Client(model) if isinstance(model, str) else model
        info = backend.info()
        if isinstance(backend, Client):
            backend = backend._clone(fingerprint=info["bundle_fingerprint"])
        sizes = {name: info[name] for name in SIZES} | {"hidden_size": info["d_model"]}
        super().__init__(PretrainedConfig(**sizes))
        self._backend = backend
        self._zeroes_pads = padding == "zeroed"
        self._cache: dict[Prompt, EncodeResult] = {}  # the most recently used is last
        self._cache_size = cache_size
        self.placement = Placement(dtype, device)
        self.train(False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> BaseModelOutput | tuple[Any, ...]:
        """Encode a batch. `input_ids` and `attention_mask` are [batch][n]. No gradient flows through the outputs."""
        _check_shapes(input_ids, attention_mask)
        wire_dtype = WIRE_DTYPES.get(self.dtype, "float32")
        if output_hidden_states and wire_dtype == "float16":
            wire_dtype = "float32"  # T5's hidden states overflow float16, and the server would refuse the call
        prompts = []
        for row, ids in enumerate(input_ids.tolist()):
            mask = None if attention_mask is None else tuple(attention_mask[row].long().tolist())
            prompts.append(Prompt(tuple(ids), mask, wire_dtype))

        if output_attentions or output_hidden_states:
            results = self._encode(
                prompts, output_attentions=output_attentions, output_hidden_states=output_hidden_states
            )
        elif self._zeroes_pads:
            results = self._encode_with_cache([_without_trailing_pads(prompt) for prompt in prompts])
        else:
            results = self._encode_with_cache(prompts)
        check_calling_pipeline(self, self.config.d_model, results)

        encodings = np.zeros((*input_ids.shape, self.config.d_model), np.float32)
        for encoding, result in zip(encodings, results, strict=True):
            encoding[: len(result.input_ids)] = result.encoding
        outputs: dict[str, Any] = {"last_hidden_state": self.placement(torch.from_numpy(encodings))}
        if output_hidden_states:
            outputs["hidden_states"] = self._by_layer(results, "hidden_states")
        if output_attentions:
            outputs["attentions"] = self._by_layer(results, "attentions")
        return tuple(outputs.values()) if return_dict is False else BaseModelOutput(**outputs)

    @property
    def encoder(self) -> SimpleNamespace:
        """Only the path `block[0].layer[0].SelfAttention.q.weight`, along which sd-scripts looks up a T5's dtype."""
        attention = SimpleNamespace(SelfAttention=SimpleNamespace(q=self.placement))
        return SimpleNamespace(block=[SimpleNamespace(layer=[attention])])

    def get_input_embeddings(self) -> NoReturn:
        cause = "A TextEncoder has no embedding table, since t5serve takes only token ids."
        raise Error(f"{cause} So its T5 cannot take a textual inversion. Load only the part that is for CLIP.")

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Write nothing, so that a pipeline that is saved over its own folder keeps the T5 that is there."""

    def _encode_with_cache(self, prompts: list[Prompt]) -> list[EncodeResult]:
        known = dict(self._cache)  # it is replaced whole, never changed, so threads need no lock
        missing = [prompt for prompt in dict.fromkeys(prompts) if prompt not in known]
        try:
            if missing:
                known.update(zip(missing, self._encode(missing), strict=True))
        except Error as error:
            if error.index is not None:
                error.index = prompts.index(missing[error.index])
            raise
        for prompt in prompts:
            known[prompt] = known.pop(prompt)
        num_evicted = max(0, len(known) - self._cache_size)
        self._cache = dict(list(known.items())[num_evicted:])
        return [known[prompt] for prompt in prompts]

    def _encode(self, prompts: list[Prompt], **options: Any) -> list[EncodeResult]:
        options["input_ids"] = [prompt.input_ids for prompt in prompts]
        options["max_length"] = max(map(len, options["input_ids"]))  # a sentence-transformers model's is lower
        options["dtype"] = prompts[0].wire_dtype
        if prompts[0].attention_mask is not None:
            options["attention_mask"] = [prompt.attention_mask for prompt in prompts]
            options["padding"] = "zeroed" if self._zeroes_pads else None
        return self._backend.encode(**options)

    def _by_layer(self, results: list[EncodeResult], field: str) -> tuple[torch.Tensor, ...]:
        batch = np.stack([getattr(result, field) for result in results])
        placed: torch.Tensor = self.placement(torch.from_numpy(batch))
        return placed.unbind(dim=1)


def _without_trailing_pads(prompt: Prompt) -> Prompt:
    """Leave out the hidden tokens at the end. Nothing attends to them, and their rows would only be zeros."""
    if prompt.attention_mask is None:
        return prompt
    length = len(prompt.attention_mask)
    while length > 1 and not prompt.attention_mask[length - 1]:
        length -= 1
    return Prompt(prompt.input_ids[:length], prompt.attention_mask[:length], prompt.wire_dtype)


def _check_arguments(dtype: torch.dtype, padding: str, cache_size: int) -> None:
    if dtype not in (*WIRE_DTYPES, torch.float32, torch.float64):
        cause = f"dtype is {brief(dtype)}. Give the type that the pipeline computes in, such as torch.bfloat16."
        raise Error(cause, "invalid_value", "dtype")
    if padding not in ("masked", "zeroed"):
        cause = f"padding is {brief(padding)}. Give 'masked' or 'zeroed'. A call with no mask attends to its pads."
        raise Error(cause, "invalid_value", "padding")
    if not isinstance(cache_size, int) or cache_size < 0:
        raise Error(
            f"cache_size is {brief(cache_size)}. Give a number of prompts, or 0.", "invalid_value", "cache_size"
        )


def _check_shapes(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> None:
    if input_ids.ndim != 2:
        raise Error(f"input_ids has the shape {list(input_ids.shape)}, not [batch, n].", "invalid_value", "input_ids")
    if attention_mask is not None and attention_mask.shape != input_ids.shape:
        cause = f"attention_mask has the shape {list(attention_mask.shape)}, and input_ids {list(input_ids.shape)}."
        raise Error(cause, "invalid_value", "attention_mask")
