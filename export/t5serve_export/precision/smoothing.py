"""Before quantizing, even out each projection's input channels. In float32 this changes no result.

A few channels are far larger than the rest, and would set the step for all. Dividing a channel where it is made,
and multiplying the weights that read it, shares that range between the input and the weights.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from t5serve.runtime.interface import EncoderInput
from t5serve_export.model.encoder import Encoder, Layer
from t5serve_export.verify.torch_session import torch_session


def smooth(encoder: Encoder, sample: Sequence[EncoderInput]) -> None:
    if encoder.arch.norm != "rms_before":
        return  # a norm after the sum feeds the residual stream too, which must keep its scale
    layers = [module for module in encoder.layers if isinstance(module, Layer)]
    groups = [group for layer in layers for group in _groups(layer, encoder.arch.activation == "relu")]
    sizes: dict[nn.Module, Tensor] = {}

    def measure(reader: nn.Module, inputs: tuple[Tensor]) -> None:
        # Each token has a scale of its own, so what counts is a channel's share of its token.
        sizes[reader] = nn.functional.normalize(inputs[0], dim=1).square().mean(dim=0).sqrt()

    hooks = [readers[0].register_forward_pre_hook(measure) for _, readers in groups]
    torch_session(encoder).encoder.run(sample)
    for hook in hooks:
        hook.remove()

    for maker, readers in groups:
        inputs = sizes[readers[0]] + 0.1 * sizes[readers[0]].mean()  # the sample may never excite a channel
        weights = torch.cat([nn.functional.normalize(reader.weight, dim=1) for reader in readers]).norm(dim=0)
        factors = ((inputs + 1e-9) / (weights + 1e-9)).sqrt()
        made = maker.get_parameter("weight")  # a norm's [channels], or a projection's [channels, in]
        made.data = made / factors.view(-1, *[1] * (made.dim() - 1))
        for reader in readers:
            reader.weight.data = reader.weight * factors


def _groups(layer: Layer, relu: bool) -> Iterator[tuple[nn.Module, list[nn.Linear]]]:
    """Each module whose output can be rescaled, with the projections that read it. Values must stay true."""
    attention, feed_forward = layer.attention, layer.feed_forward
    yield layer.around_attention.norm, [attention.query, attention.key, attention.value]
    yield layer.around_feed_forward.norm, [linear for linear in (feed_forward.expand, feed_forward.gated) if linear]
    if feed_forward.gated is not None:
        yield feed_forward.gated, [feed_forward.output]
    elif relu:  # the one activation that a positive factor passes through
        yield feed_forward.expand, [feed_forward.output]
