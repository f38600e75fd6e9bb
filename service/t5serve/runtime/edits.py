"""Turn the edits of a batch's texts into the graph's inputs: `Edits`, in the exporter's model/packed.py."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from t5serve.runtime.arrays import Arrays, Floats, Integers
from t5serve.runtime.packing import edit_input


@dataclass(frozen=True)
class SiteEdit:
    """A write to one site of one text."""

    site: str  # a tap, such as `head_outputs.3`
    width: int  # of the site's rows
    columns: slice  # one head's, or all
    positions: Integers | None  # negative ones count from the end; None is every token
    values: Floats  # [positions or 1, columns]
    adds: bool  # or else it sets

    @property
    def is_uniform(self) -> bool:
        """Whether it does the same to every token."""
        return self.positions is None and len(self.values) == 1


class AffineEdit(NamedTuple):
    """What all edits of one site do to one text: a token's row becomes row * scale + shift."""

    positions: Integers
    scales: Floats  # [positions or 1, width]
    shifts: Floats


def combine(edits: Sequence[SiteEdit], length: int) -> AffineEdit:
    """Combine one site's edits, in order, into a scale and a shift for each value."""
    is_edited = np.zeros(length, bool)
    for edit in edits:
        is_edited[slice(None) if edit.positions is None else edit.positions] = True
    positions = np.flatnonzero(is_edited)
    shape = (1 if all(edit.is_uniform for edit in edits) else len(positions), edits[0].width)
    affine = AffineEdit(positions, np.ones(shape, np.float32), np.zeros(shape, np.float32))
    for edit in edits:
        rows = slice(None) if edit.positions is None else np.searchsorted(positions, edit.positions % length)
        if edit.adds:
            affine.shifts[rows, edit.columns] += edit.values
        else:
            affine.scales[rows, edit.columns] = 0
            affine.shifts[rows, edit.columns] = edit.values
    return affine


class SiteWrites:
    """All that a batch writes to one site."""

    def __init__(self, width: int) -> None:
        # Choice 0 leaves a row as it is.
        self._scales = [np.ones((1, width), np.float32)]
        self._shifts = [np.zeros((1, width), np.float32)]
        self._num_choices = 1
        self._edited_rows: list[Integers] = []
        self._source_rows: list[Integers] = []
        self._choices: list[Integers] = []

    def add(self, rows: Integers, affine: AffineEdit | None, copied_rows: Integers | None = None) -> None:
        """Add one text's `rows`. With `copied_rows`, they are first copied from those."""
        choices = np.zeros(len(rows), np.int64)
        if affine is not None:
            choices[affine.positions] = self._num_choices + np.arange(len(affine.scales))
            self._scales.append(affine.scales)
            self._shifts.append(affine.shifts)
            self._num_choices += len(affine.scales)
        if copied_rows is None:
            rows = copied_rows = rows[choices > 0]
            choices = choices[choices > 0]
        self._edited_rows.append(rows)
        self._source_rows.append(copied_rows)
        self._choices.append(choices)

    def inputs(self, site: str) -> Arrays:
        return {
            edit_input(site, "edited_rows"): np.concatenate(self._edited_rows),
            edit_input(site, "source_rows"): np.concatenate(self._source_rows),
            edit_input(site, "choices"): np.concatenate(self._choices),
            edit_input(site, "scales"): np.concatenate(self._scales),
            edit_input(site, "shifts"): np.concatenate(self._shifts),
        }


class BatchWrites:
    def __init__(self, d_model: int) -> None:
        self._d_model = d_model
        self._by_site: dict[str, SiteWrites] = {}

    def add(self, rows: Integers, edits: Sequence[SiteEdit], copies: dict[str, Integers]) -> None:
        """Add one text. `copies` has the site at which it joins the batch, if any, with the rows to copy there."""
        edits_by_site: dict[str, list[SiteEdit]] = defaultdict(list)
        for edit in edits:
            edits_by_site[edit.site].append(edit)
        for site in edits_by_site.keys() | copies.keys():
            own = edits_by_site[site]
            if site not in self._by_site:
                self._by_site[site] = SiteWrites(own[0].width if own else self._d_model)
            self._by_site[site].add(rows, combine(own, len(rows)) if own else None, copies.get(site))

    def inputs(self) -> Arrays:
        inputs: Arrays = {}
        for site, writes in self._by_site.items():
            inputs |= writes.inputs(site)
        return inputs
