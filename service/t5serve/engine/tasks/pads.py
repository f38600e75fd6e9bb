"""Leave out the masked pads whose rows are never read, or are known to equal another's.

A masked pad attends only to the text. Once all of the text lies in its last bucket, every further pad has the same
input, keys and bias, and so the same row in every layer. docs/attention.md works an example.
"""

from dataclasses import replace

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Mask
from t5serve.runtime.bias import BiasTables
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.packing import count_leading_equals


def apply_mask(
    text: EncoderInput, mask: Mask, arch: Architecture, learned: BiasTables | None, index: int, *, reads_pads: bool
) -> EncoderInput:
    """The text, with only the tokens that must be computed. Its taps still have a row for each position.

    Unless `reads_pads`, the pads' rows hold no meaning, and the taps end with the last visible token. `index` is
    the input's, for an error.
    """
    bias = text.bias_override or learned
    visible = np.flatnonzero(mask)
    if len(visible) == 0:
        _check_empty_mask(text, arch, index)
        visible = np.array([0])  # all tokens are alike, so attending to all is attending to one
    start = int(visible[0])
    stop = int(visible[-1]) + 1
    length = len(mask) if reads_pads else stop

    if text.edits:  # they count positions from both ends, and make a pad differ from the next
        start, stop = 0, len(mask)
    elif arch.num_positions or bias is None:  # each position has an input of its own
        start, stop = 0, length
    elif reads_pads:
        start = max(0, min(start - bias.reach, count_leading_equals(text.ids) - 1))
        stop = min(length, max(stop + bias.reach, length - count_leading_equals(text.ids[::-1]) + 1))

    source_rows = np.arange(length).clip(start, stop - 1) - start
    return replace(
        text,
        ids=text.ids[start:stop],
        token_type_ids=None if text.token_type_ids is None else text.token_type_ids[start:stop],
        key_positions=visible - start,
        tap_rows=source_rows,
        mean_rows=None if text.mean_rows is None else source_rows[text.mean_rows],
    )


def _check_empty_mask(text: EncoderInput, arch: Architecture, index: int) -> None:
    """With no ones, transformers attends to all tokens evenly. That means something only if they are all alike."""
    if (text.ids != text.ids[0]).any():
        difference = "its ids are not all the same"
    elif text.edits:
        difference = "edits would make its tokens differ"
    elif arch.num_positions:
        difference = "this model's positions make its tokens differ"
    else:
        return
    cause = f"has an attention_mask with no ones, and {difference}."
    raise RequestError("invalid_value", cause, "give it at least one 1", param="attention_mask", index=index)
