"""Run one batch of texts, which may come from different requests and want different things."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from t5serve.engine.metrics import Metrics
from t5serve.errors import RequestError
from t5serve.runtime.graph import Floats, Text
from t5serve.runtime.session import Runner

Fields = dict[str, Any]
Rows = Mapping[str, Floats]


@dataclass
class Task:
    """One text. It passes the encoder once, and then has a turn in each batch until `advance` gives a result."""

    text: Text
    taps: Collection[str]
    advance: Callable[[Rows], Fields | None]  # is handed the text's rows of the encoding and of the taps
    num_more_tokens: int = 0  # what it will cost beyond the encoder
    rows: Rows | None = None

    def __len__(self) -> int:
        return len(self.text.ids) + self.num_more_tokens


def infer(session: Runner, metrics: Metrics, tasks: Sequence[Task]) -> list[Fields | Exception | None]:
    """Each task's result, or the error that is its alone, or None if it needs another turn."""
    if new := [task for task in tasks if task.rows is None]:
        _encode(session, new)
        metrics.record_batch([len(task.text.ids) for task in new])
    outcomes: list[Fields | Exception | None] = []
    for task in tasks:
        assert task.rows is not None
        try:
            with np.errstate(invalid="ignore", over="ignore"):  # values that are not finite are reported later
                outcomes.append(task.advance(task.rows))
        except RequestError as error:
            outcomes.append(error)
    for task, outcome in zip(tasks, outcomes, strict=True):
        if outcome is not None:
            task.rows = None  # they are views of the whole batch
    return outcomes


def _encode(session: Runner, tasks: Sequence[Task]) -> None:
    tapped: dict[str, list[int]] = defaultdict(list)  # by tap, the packed rows that someone wants
    places = []  # for each task, where its rows are in each output of the graph
    start = 0
    for task in tasks:
        length = len(task.text.ids)
        place = {"encoding": slice(start, start + length)}
        for name in task.taps:
            place[name] = slice(len(tapped[name]), len(tapped[name]) + length)
            tapped[name].extend(range(start, start + length))
        places.append(place)
        start += length
    packed = session.run(
        [task.text for task in tasks], {name: np.array(rows, np.int64) for name, rows in tapped.items()}
    )
    for task, place in zip(tasks, places, strict=True):
        task.rows = {name: packed[name][rows] for name, rows in place.items()}
