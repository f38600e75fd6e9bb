"""Run one batch of texts, which may come from different requests and want different outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from t5serve.engine.metrics import Metrics
from t5serve.engine.outputs import Outputs, Tensors
from t5serve.errors import RequestError
from t5serve.runtime.graph import Text
from t5serve.runtime.session import Runner


@dataclass(frozen=True)
class Task:
    text: Text
    outputs: Outputs

    def __len__(self) -> int:
        return len(self.text.ids)


def infer(session: Runner, metrics: Metrics, tasks: Sequence[Task]) -> list[Tensors | Exception]:
    """Each task's tensors, or the error that is its alone."""
    tapped: dict[str, list[int]] = defaultdict(list)  # by tap, the packed rows that someone wants
    places = []  # for each task, where its rows are in each output of the graph
    start = 0
    for task in tasks:
        place = {"encoding": slice(start, start + len(task))}
        for name in task.outputs.taps:
            place[name] = slice(len(tapped[name]), len(tapped[name]) + len(task))
            tapped[name].extend(range(start, start + len(task)))
        places.append(place)
        start += len(task)

    metrics.record_batch([len(task) for task in tasks])
    packed = session.run(
        [task.text for task in tasks],
        {name: np.array(rows, np.int64) for name, rows in tapped.items()},
    )

    results: list[Tensors | Exception] = []
    for task, place in zip(tasks, places, strict=True):
        try:
            with np.errstate(invalid="ignore", over="ignore"):  # `make` reports values that are not finite
                results.append(task.outputs.make({name: packed[name][rows] for name, rows in place.items()}))
        except RequestError as error:
            results.append(error)
    return results
