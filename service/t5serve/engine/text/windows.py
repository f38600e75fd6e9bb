"""Split a long text's tokens into windows, each of which the model reads as a text of its own."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest
from t5serve.errors import RequestError, raise_limit
from t5serve.runtime.arrays import Integers
from t5serve_client.errors import Remedy, brief

ADD_WINDOW = Remedy("read it in parts with {}", "window")
# Any other option is about the tokens of one pass, and a text in windows has several passes.
OPTIONS_WITH_WINDOWS = (
    *("window", "overlap", "text", "prompt", "prompt_name", "max_length", "truncate"),
    *("pooling", "normalize", "dtype", "head_mask", "bias_scale", "bias_override"),
)


@dataclass(frozen=True)
class Window:
    own: slice  # the positions of its part of the text
    positions: Integers  # of all its tokens: those before the text, its own, and those after the text


class WindowSplitter:
    """Splits the texts of one request, and holds their windows to the limit on inputs."""

    def __init__(self, overlap: int, limits: Limits, param: str) -> None:
        """`param` is the field that has the texts."""
        self._overlap = overlap
        self._max_windows = limits.max_inputs
        self._param = param
        self._num_windows = 0

    def split(self, index: int, length: int, text: slice, size: int) -> list[Window]:
        """Split the `text` among an input's `length` tokens into parts of `size`. The others go with every part."""
        if self._overlap >= size:
            cause = f"overlap is {brief(self._overlap)}, and a window holds only {size} tokens of a text."
            raise RequestError("invalid_value", cause, "lower it", Remedy("raise {}", "window"), param="overlap")
        # A window starts wherever it would hold a token that the one before it does not. An empty text has one too.
        starts = range(text.start, max(text.stop - self._overlap, text.start + 1), size - self._overlap)
        self._count(index, len(starts))
        before, after = np.arange(text.start), np.arange(text.stop, length)
        windows = []
        for start in starts:
            stop = min(start + size, text.stop)
            windows.append(Window(slice(start, stop), np.concatenate([before, np.arange(start, stop), after])))
        return windows

    def _count(self, index: int, num_windows: int) -> None:
        self._num_windows += num_windows
        if self._num_windows <= self._max_windows:
            return
        fewer = [Remedy("raise {}", "window"), Remedy("lower {}", "overlap"), raise_limit("max_inputs")]
        if num_windows > self._max_windows:
            cause = f"has {num_windows} windows, and the limit is {self._max_windows}."
            raise RequestError("too_many_inputs", cause, "split it", *fewer, param=self._param, index=index)
        cause = f"The texts have over {self._max_windows} windows, which is the limit."
        raise RequestError("too_many_inputs", cause, "send them in several requests", *fewer, param=self._param)


def options_against_windows(request: EncodeRequest) -> list[str]:
    return [name for name, value in request if name not in OPTIONS_WITH_WINDOWS and value not in (None, False)]


def refuse_lone_overlap() -> NoReturn:
    cause = "overlap is what neighbouring windows share."
    raise RequestError("invalid_value", cause, Remedy("add {}", "window"), "leave it out", param="overlap")
