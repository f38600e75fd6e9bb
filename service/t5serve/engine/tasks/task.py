"""A task takes one text through the model: a step in the encoder, and then any number in the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from t5serve.runtime.arrays import Activations
from t5serve.runtime.encoder import EncoderInput

Result = TypeVar("Result", covariant=True)

# The groups of the steps that follow the encoder's.
DECODER = "decoder"
OUTPUTS = "outputs"  # work in numpy alone


@dataclass(frozen=True)
class Step:
    """What the scheduler knows of a task's next piece of work."""

    group: Hashable  # only steps of one group can share a batch
    num_tokens: int
    work: float  # see cost.py
    cache_tokens: int = 0  # the room in the KV cache that it takes, which the task then keeps


class Task(ABC, Generic[Result]):
    # What it holds from its first step to its last.
    held_bytes = 0
    cache_tokens = 0

    num_values = 0  # in its result's tensors
    num_given = 0  # the tokens of its input: not a prompt's, nor those that are repeated or predicted
    num_unknown = 0  # the <unk> tokens among those
    num_pads = 0  # the log and the metrics count these beside `num_tokens`
    gives_result = True  # of the tasks of one input's windows, only the first does

    def __init__(self, index: int, text: EncoderInput, num_tokens: int, work: float) -> None:
        self.index = index  # of its input, in the request
        self.text = text
        self.num_tokens = num_tokens  # for a reply's usage: all that it has read and made so far, but no pads
        self.work = work  # of all its steps
        # A batch has one position bias.
        scale = None if text.bias_scale is None else text.bias_scale.tobytes()
        group = (scale, id(text.bias_override))
        self.step: Step | None = Step(group, len(text.ids), work, self.cache_tokens)  # None once the task is finished

    def add_work(self, work: float) -> None:
        """Make the next step that much larger."""
        assert self.step is not None
        self.work += work
        self.step = replace(self.step, work=self.step.work + work)

    @abstractmethod
    def after_encoder(self, activations: Activations) -> None:
        """Take what is needed from the activations, which are views of the whole batch, and set the next step."""

    @abstractmethod
    def result(self) -> Result:
        """The result of a finished task."""

    def release(self) -> None:
        """Free what the task holds between steps. A task with one step holds nothing."""
        return


def results_of(tasks: Sequence[Task[Result]]) -> Iterator[Result]:
    """One result for each input, in order, made only as it is read. bfloat16 tensors are their bits, as uint16."""
    for task in tasks:
        if task.gives_result:
            yield task.result()


def unknown_share(tasks: Sequence[Task[Result]]) -> float:
    """The share of <unk> among the inputs' own tokens. A whole text may be one <unk>, so no others are counted."""
    num_unknown = sum(task.num_unknown for task in tasks)
    num_given = sum(task.num_given for task in tasks)
    return num_unknown / max(num_given, num_unknown, 1)  # a prompt can have <unk> tokens too
