"""A task is one text's way through the model: a turn in the encoder, and then any number in the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from t5serve.runtime.arrays import Activations
from t5serve.runtime.encoder import EncoderInput

Result = TypeVar("Result", covariant=True)

DECODER = "decoder"  # the group of all turns in the decoder


@dataclass(frozen=True)
class Turn:
    """A task's next pass through a graph."""

    group: Hashable  # only turns of one group can share a batch
    num_tokens: int
    work: float  # see cost.py


class Task(ABC, Generic[Result]):
    held_bytes = 0  # what it holds from its first turn to its last
    num_values = 0  # in its result's tensors
    num_given = 0  # the tokens of its input: not a prompt's, nor those that are repeated or predicted
    num_unknown = 0  # the <unk> tokens among those
    num_pads = 0  # the log and the metrics count these beside `num_tokens`
    gives_result = True  # of the tasks of one input's windows, only the first does

    def __init__(self, index: int, text: EncoderInput, num_tokens: int, work: float) -> None:
        self.index = index  # of its input, in the request
        self.text = text
        self.num_tokens = num_tokens  # for a reply's usage: all that it has read and made so far, but no pads
        self.work = work  # of all its turns
        # A batch has one position bias.
        scale = None if text.bias_scale is None else text.bias_scale.tobytes()
        group = (scale, id(text.bias_override))
        self.turn: Turn | None = Turn(group, len(text.ids), work)  # None once the task is finished

    def add_work(self, work: float) -> None:
        """Make the next turn that much larger."""
        assert self.turn is not None
        self.work += work
        self.turn = replace(self.turn, work=self.turn.work + work)

    @abstractmethod
    def after_encoder(self, activations: Activations) -> None:
        """Take what is needed from the activations, which are views of the whole batch, and set the next turn."""

    @abstractmethod
    def result(self) -> Result:
        """Once the task is finished."""

    def release(self) -> None:
        """Give back what it holds between turns. A task with one turn holds nothing."""
        return


def results_of(tasks: Sequence[Task[Result]]) -> Iterator[Result]:
    """One for each input, in order, and made only as it is read. bfloat16 tensors are their bits, as uint16."""
    for task in tasks:
        if task.gives_result:
            yield task.result()


def unknown_share(tasks: Sequence[Task[Result]]) -> float:
    """A whole run of unknown characters is one <unk>, so any tokens but the inputs' own would hide it."""
    num_unknown = sum(task.num_unknown for task in tasks)
    num_given = sum(task.num_given for task in tasks)
    return num_unknown / max(num_given, num_unknown, 1)  # a prompt can have <unk> tokens too
