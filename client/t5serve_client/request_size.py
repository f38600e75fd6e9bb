"""Learn how many inputs fit into one request, from the requests that were too large."""

from dataclasses import dataclass


@dataclass
class RequestSize:
    """Halves after a request that was too large, and doubles again after a run of successes.

    One long text should not keep all later requests small, so the size always grows again. But each time that growing
    fails, the next try waits four times as long. So a fixed limit costs only a few failed requests.
    """

    max_inputs: int
    num_inputs: int  # in the next request
    _num_successes: int = 0
    _successes_needed: int = 1
    _is_untried: bool = False  # whether the size has grown, and no request of that size has been answered

    def record_too_large(self, num_inputs: int) -> None:
        if self._is_untried:
            self._successes_needed *= 4
        self._is_untried = False
        self._num_successes = 0
        self.num_inputs = min(self.num_inputs, num_inputs // 2)

    def record_success(self, num_inputs: int) -> None:
        if not self.num_inputs <= num_inputs < self.max_inputs:
            return
        if self._is_untried:
            self._successes_needed = max(1, self._successes_needed // 2)
        self._num_successes += 1
        self._is_untried = self._num_successes >= self._successes_needed
        if self._is_untried:
            self.num_inputs = min(2 * self.num_inputs, self.max_inputs)
