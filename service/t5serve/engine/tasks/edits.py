"""Check a request's edits against the model and its texts, and give each text its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.engine import requests
from t5serve.engine.loaded import LoadedBundle
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Floats
from t5serve.runtime.edits import Edit
from t5serve.runtime.packing import tap_width
from t5serve_client.errors import brief

TAPS = {"residual": "hidden_states", "head": "head_outputs", "ffn": "ffn_activations"}  # by site
# An edit for all texts is checked against each of them. This bounds those checks in one request.
MAX_EDITED_TEXTS = 2**18
# A turn cannot be stopped, so a text's edits may write at most this many times all of its activations.
MAX_REWRITES = 4
# A factor and a term in float32, for the text and again for its batch, and the result on the device.
BYTES_PER_EDITED_VALUE = 20


@dataclass(frozen=True)
class TextEdits:
    edits: Sequence[Edit] = ()
    work: float = 0
    working_bytes: int = 0  # during its turn


NO_EDITS = TextEdits()


def read_edits(
    model: LoadedBundle, asked: Sequence[requests.Edit], lengths: Sequence[int]
) -> tuple[list[TextEdits], int]:
    """Each text's edits, and the bytes that all of them will take."""
    num_checks = sum(len(lengths) if edit.input is None else 1 for edit in asked)
    if num_checks > MAX_EDITED_TEXTS:
        cause = f"The texts have {num_checks} edits between them, and the limit is {MAX_EDITED_TEXTS}."
        raise RequestError("too_many_inputs", cause, "send them in several requests", param="edits")

    by_text: list[list[Edit]] = [[] for _ in lengths]
    num_bytes = 0
    for place, stated in enumerate(asked):
        with _blaming(place):
            if stated.site == "ffn":
                model.check_ffn_is_true("edits")
            edit = _check_against_model(stated, model.arch)
            extremes = (min(stated.positions), max(stated.positions)) if stated.positions else (0, 0)
            for index in _edited_texts(stated, len(lengths)):
                _check_against_text(stated, extremes, index, lengths[index])
                by_text[index].append(edit)
        num_bytes += edit.values.nbytes
    weighed = [_weigh(model, edits, index, lengths[index]) for index, edits in enumerate(by_text)]
    return weighed, num_bytes + _bytes_at_once(model, weighed, lengths)


@contextmanager
def _blaming(place: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.param = "edits"
        error.edit = place
        raise


def _check_against_model(edit: requests.Edit, arch: Architecture) -> Edit:
    [layer] = requests.select([edit.layer], arch.num_layers, "layer")
    site = f"{TAPS[edit.site]}.{layer}"
    width = tap_width(site, arch)
    columns = slice(0, width)
    if (edit.site == "head") != (edit.head is not None):
        raise RequestError("invalid_value", "head is needed with the site 'head', and goes with no other.")
    if edit.head is not None:
        [head] = requests.select([edit.head], arch.num_heads, "head")
        columns = slice(head * arch.d_kv, (head + 1) * arch.d_kv)

    positions = None
    if edit.positions is not None:
        # Any that int64 cannot hold is out of range, which the check against a text will say.
        positions = np.array(edit.positions, object).clip(-(2**62), 2**62).astype(np.int64)
    values = _read_values(edit, columns.stop - columns.start)
    return Edit(site, width, columns, positions, values, adds=edit.add is not None)


def _read_values(edit: requests.Edit, width: int) -> Floats:
    if (edit.set is None) == (edit.add is None):
        raise RequestError("invalid_value", "Give either set or add.")
    values: Any = edit.set or edit.add
    for row in _rows(edit) or [values]:
        if len(row) != width:
            cause = f"The values are {len(row)} wide, and the site {edit.site!r} is {width} wide in this model."
            raise RequestError("invalid_value", cause)
    if edit.positions and (rows := _rows(edit)) and len(rows) != len(edit.positions):
        cause = f"There are {len(edit.positions)} positions and {len(rows)} rows of values."
        raise RequestError("invalid_value", cause, "give a row for each", "one vector for all")
    return np.array(values, np.float32, ndmin=2)


def _rows(edit: requests.Edit) -> Sequence[Sequence[float]]:
    """None of them if the edit has one vector for every position."""
    values: Any = edit.set or edit.add
    return values if isinstance(values[0], list) else ()


def _edited_texts(edit: requests.Edit, num_texts: int) -> Sequence[int]:
    if edit.input is None:
        return range(num_texts)
    if edit.input >= num_texts:
        raise RequestError("invalid_value", f"input is {brief(edit.input)}, and the last text is {num_texts - 1}.")
    return [edit.input]


def _check_against_text(edit: requests.Edit, extremes: tuple[int, int], index: int, length: int) -> None:
    """`extremes` are its lowest position and its highest."""
    if edit.positions is None:
        if (rows := _rows(edit)) and len(rows) != length:
            cause = f"has {length} tokens, and there are {len(rows)} rows of values."
            raise RequestError("invalid_value", cause, "give a row for each", "list the positions", index=index)
        return
    for position in extremes:
        if not -length <= position < length:
            cause = f"has {length} tokens, and positions has {brief(position)}."
            raise RequestError("invalid_value", cause, f"use {-length} to {length - 1}", index=index)
    if len({position % length for position in edit.positions}) < len(edit.positions):
        raise RequestError("invalid_value", f"has {length} tokens, and positions names one of them twice.", index=index)


def _weigh(model: LoadedBundle, edits: list[Edit], index: int, length: int) -> TextEdits:
    arch = model.arch
    num_written = 0
    num_rows: dict[str, int] = defaultdict(int)  # by site
    for edit in edits:
        num_positions = length if edit.positions is None else len(edit.positions)
        num_written += num_positions * edit.values.shape[1]
        num_rows[edit.site] += num_positions
    limit = MAX_REWRITES * length * arch.num_layers * (arch.d_model + arch.attention_width + arch.d_ff)
    if num_written > limit:
        cause = f"has edits that write {num_written} values, and the limit for its length is {limit}."
        raise RequestError("invalid_value", cause, "sum the edits that add to one place", param="edits", index=index)
    num_edited = sum(min(count, length) * tap_width(site, arch) for site, count in num_rows.items())
    work = model.work.host((num_written + num_edited) // 4)  # copying a value is quicker than making one
    return TextEdits(edits, work, num_edited * BYTES_PER_EDITED_VALUE)


def _bytes_at_once(model: LoadedBundle, texts: Sequence[TextEdits], lengths: Sequence[int]) -> int:
    """In as many of the request's batches as can run at once."""
    tuning = model.session.tuning
    num_tokens = tuning.num_bulk_batches * max(tuning.max_batch_tokens, *lengths)
    most_per_token = max(text.working_bytes // length for text, length in zip(texts, lengths, strict=True))
    return min(sum(text.working_bytes for text in texts), num_tokens * most_per_token)
