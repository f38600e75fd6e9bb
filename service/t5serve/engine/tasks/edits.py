"""Check a request's edits against the model and its texts, and give each text its own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from t5serve.engine.cost import Reserve
from t5serve.engine.indices import check_positions, select
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.requests import Edit
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Floats, Integers
from t5serve.runtime.edits import SiteEdit
from t5serve.runtime.packing import tap_width
from t5serve_client.errors import brief

TAPS = {"residual": "hidden_states", "head": "head_outputs", "ffn": "ffn_activations"}  # by site
# An edit for all texts is checked against each of them. This bounds those checks in one request.
MAX_EDITED_TEXTS = 2**18
# A step cannot be stopped, so a text's edits may write at most this many times all of its activations.
MAX_REWRITES = 4
# A scale and a shift in float32, for the text and again for its batch, and the result on the device.
BYTES_PER_EDITED_VALUE = 20


@dataclass(frozen=True)
class TextEdits:
    edits: Sequence[SiteEdit] = ()
    work: float = 0
    working_bytes: int = 0  # during its step


NO_EDITS = TextEdits()


def read_edits(
    model: LoadedBundle, requested: Sequence[Edit], lengths: Sequence[int], reserve: Reserve | None
) -> tuple[list[TextEdits], int]:
    """Each text's edits, and the bytes that applying them will take."""
    num_checks = sum(len(lengths) if edit.input is None else 1 for edit in requested)
    if num_checks > MAX_EDITED_TEXTS:
        cause = f"The texts have {num_checks} edits between them, and the limit is {MAX_EDITED_TEXTS}."
        raise RequestError("too_many_inputs", cause, "send them in several requests", param="edits")

    by_text: list[list[SiteEdit]] = [[] for _ in lengths]
    for edit_index, requested_edit in enumerate(requested):
        try:
            indices = _edited_texts(requested_edit, len(lengths))
            edit = _read_edit(model, requested_edit, {index: lengths[index] for index in indices})
        except RequestError as error:
            error.param = "edits"
            error.edit = edit_index
            raise
        if reserve is not None:
            reserve(edit.values.nbytes)
        for index in indices:
            by_text[index].append(edit)
    texts = [_estimate(model, edits, index, lengths[index]) for index, edits in enumerate(by_text)]
    return texts, _bytes_at_once(model, texts, lengths)


def _read_edit(model: LoadedBundle, edit: Edit, lengths: Mapping[int, int]) -> SiteEdit:
    """Check an edit against the model and its texts. `lengths` are those texts', by their indices."""
    arch = model.arch
    if edit.site == "ffn":
        model.check_ffn_is_true("edits")
    [layer] = select([edit.layer], arch.num_layers, "layer")
    site = f"{TAPS[edit.site]}.{layer}"
    width = tap_width(site, arch)
    columns = slice(0, width)
    if (edit.site == "head") != (edit.head is not None):
        raise RequestError("invalid_value", "head is needed with the site 'head', and goes with no other.")
    if edit.head is not None:
        [head] = select([edit.head], arch.num_heads, "head")
        columns = slice(head * arch.d_kv, (head + 1) * arch.d_kv)
    values = _read_values(edit, columns.stop - columns.start)

    first_index_by_length: dict[int, int] = {}  # texts of one length pass or fail alike
    for index, length in lengths.items():
        first_index_by_length.setdefault(length, index)
    positions = None
    if edit.positions is not None:
        positions = _read_positions(edit.positions, first_index_by_length)
    elif rows := _rows(edit):
        _check_row_for_each_token(len(rows), first_index_by_length)
    return SiteEdit(site, width, columns, positions, values, adds=edit.add is not None)


def _read_values(edit: Edit, width: int) -> Floats:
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


def _rows(edit: Edit) -> Sequence[Sequence[float]]:
    """The edit's rows of values, or none if it has one vector for every position."""
    values: Any = edit.set or edit.add
    return values if isinstance(values[0], list) else ()


def _edited_texts(edit: Edit, num_texts: int) -> Sequence[int]:
    if edit.input is None:
        return range(num_texts)
    if edit.input >= num_texts:
        raise RequestError("invalid_value", f"input is {brief(edit.input)}, and the last text is {num_texts - 1}.")
    return [edit.input]


def _read_positions(listed: list[int], first_index_by_length: Mapping[int, int]) -> Integers:
    extremes = (min(listed), max(listed))
    for length, index in first_index_by_length.items():
        check_positions(extremes, length, "positions", index)
    positions = np.array(listed, np.int64)
    for length, index in first_index_by_length.items():
        if np.bincount(positions % length).max() > 1:
            cause = f"has {length} tokens, and positions names one of them twice."
            raise RequestError("invalid_value", cause, index=index)
    return positions


def _check_row_for_each_token(num_rows: int, first_index_by_length: Mapping[int, int]) -> None:
    for length, index in first_index_by_length.items():
        if num_rows != length:
            cause = f"has {length} tokens, and there are {num_rows} rows of values."
            raise RequestError("invalid_value", cause, "give a row for each", "list the positions", index=index)


def _estimate(model: LoadedBundle, edits: list[SiteEdit], index: int, length: int) -> TextEdits:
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
        remedy = "sum the edits that add to the same values"
        raise RequestError("invalid_value", cause, remedy, param="edits", index=index)
    num_edited = sum(min(count, length) * tap_width(site, arch) for site, count in num_rows.items())
    work = model.work.host((num_written + num_edited) // 4)  # copying a value is quicker than making one
    return TextEdits(edits, work, num_edited * BYTES_PER_EDITED_VALUE)


def _bytes_at_once(model: LoadedBundle, texts: Sequence[TextEdits], lengths: Sequence[int]) -> int:
    """The edits' memory in as many of the request's batches as can run at once."""
    tuning = model.session.tuning
    num_tokens = tuning.num_bulk_batches * max(tuning.max_batch_tokens, *lengths)
    most_per_token = max(text.working_bytes // length for text, length in zip(texts, lengths, strict=True))
    return min(sum(text.working_bytes for text in texts), num_tokens * most_per_token)
