"""Route a call's edits to its requests: each request gets the edits of its own inputs, and those for all inputs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from t5serve_client.nested import size_of

# An edit's numbers fill a body, but are far less work than as many characters of text.
NUMBERS_PER_CHARACTER = 6
CHARACTERS_PER_EDIT = 8  # so that a request stays within the limit on the number of edits


class EditRouter:
    """Indexes edits by their `input`. A malformed edit goes into every request, and the engine refuses it there."""

    def __init__(self, edits: list[Any]) -> None:
        self._edits = edits
        # Both hold indices into `edits`.
        self._for_all: list[int] = []
        self._by_input: dict[int, list[int]] = defaultdict(list)
        for edit_index, edit in enumerate(edits):
            input_index: Any = edit.get("input") if isinstance(edit, dict) else None
            if type(input_index) in (int, float) and input_index == int(input_index) >= 0:
                self._by_input[int(input_index)].append(edit_index)
            else:
                self._for_all.append(edit_index)

    def size_for_input(self, input_index: int) -> int:
        """What one input's own edits add to a request, in characters of text."""
        own = [self._edits[edit_index] for edit_index in self._by_input.get(input_index, ())]
        return len(own) * CHARACTERS_PER_EDIT + size_of(own) // NUMBERS_PER_CHARACTER

    def indices_for(self, input_indices: Sequence[int]) -> list[int]:
        """The indices of the edits that apply to these inputs, in order."""
        edit_indices = list(self._for_all)
        for input_index in input_indices:
            edit_indices += self._by_input.get(input_index, ())
        return sorted(edit_indices)

    def for_request(self, input_indices: Sequence[int]) -> list[Any]:
        """The edits that apply to these inputs, with `input` counted from the start of the request."""
        renumbered = {}
        for position, input_index in enumerate(input_indices):
            for edit_index in self._by_input.get(input_index, ()):
                renumbered[edit_index] = self._edits[edit_index] | {"input": position}
        return [renumbered.get(index, self._edits[index]) for index in self.indices_for(input_indices)]

    def first_out_of_range(self, num_inputs: int) -> tuple[int, int] | None:
        """The index and the `input` of the first edit whose input does not exist."""
        found = [(edit_indices[0], index) for index, edit_indices in self._by_input.items() if index >= num_inputs]
        return min(found, default=None)
