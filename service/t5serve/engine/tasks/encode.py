"""Encode: one pass through the encoder, from which the requested outputs are made."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from t5serve.engine.cost import BYTES_PER_TASK, FEWER_TEXTS, MemoryEstimate, Reserve
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.attention import FEWER_HEADS
from t5serve.engine.outputs.plan import EncodePlan, InputText
from t5serve.engine.outputs.table import BY_HEAD, choose_outputs
from t5serve.engine.outputs.tensors import Tensors
from t5serve.engine.requests import EncodeRequest
from t5serve.engine.tasks.edits import NO_EDITS, TextEdits, read_edits
from t5serve.engine.tasks.interventions import read_head_masks
from t5serve.engine.tasks.pads import apply_mask
from t5serve.engine.tasks.task import Task
from t5serve.runtime.arrays import Activations
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.packing import tap_width
from t5serve_client.results import EncodeResult


def plan_encode(
    model: LoadedBundle, request: EncodeRequest, reserve: Reserve | None
) -> tuple[list["EncodeTask"], MemoryEstimate]:
    """Tokenize and check a request. Nothing here runs the model."""
    plan = EncodePlan(model, request, choose_outputs(request))
    inputs = model.reader.read(request, plan.prompt, reserve, offers_windows=True)
    head_masks = read_head_masks(request.head_mask, model.arch, len(inputs), "head_mask")
    tasks = []
    remedies = (FEWER_TEXTS,) if BY_HEAD.isdisjoint(plan.outputs) else (FEWER_TEXTS, FEWER_HEADS)
    memory = MemoryEstimate(dtype=request.dtype, inputs=inputs, remedies=remedies)
    edits = [NO_EDITS] * len(inputs)
    if request.edits:
        edits, memory.working_bytes = read_edits(model, request.edits, [len(tokens.ids) for tokens in inputs], reserve)
    for index, tokens in enumerate(inputs):
        if reserve is not None:
            reserve(BYTES_PER_TASK)
        key_mask = None if request.padding == "attended" else tokens.mask
        task = EncodeTask(plan, InputText(index, tokens, key_mask, head_masks[index]), edits[index])
        tasks.append(task)
        memory.num_values += task.num_values
    if len(tasks) > 1:
        find_repeats(tasks)
    if tasks[0].text.taps:
        memory.working_bytes += _tapped_bytes(model, tasks)
    return tasks, memory


def find_repeats(tasks: Sequence["EncodeTask"]) -> None:
    """Give one request's equal inputs the same `input_key`."""
    keys: dict[Hashable, int] = {}
    for task in tasks:
        task.input_key = keys.setdefault(task.identity(), len(keys))


def merge_repeats(tasks: Sequence[Task[Any]]) -> None:
    """Encode only the first of equal inputs. Requests share nothing, or one caller could time another's texts."""
    originals: dict[int, EncodeTask] = {}
    for task in tasks:
        if isinstance(task, EncodeTask) and (original := originals.setdefault(task.input_key, task)) is not task:
            original.add_repeat(task)


def _tapped_bytes(model: LoadedBundle, tasks: list["EncodeTask"]) -> int:
    """The activations that the graph returns for a request, in as many of its batches as can run at once."""
    tuning = model.session.tuning
    tokens_in_a_batch = max(tuning.max_batch_tokens, *(len(task.text.ids) for task in tasks))
    tokens_at_once = tuning.num_bulk_batches * tokens_in_a_batch
    most_rows_per_token = max(task.num_tapped_rows / len(task.text.ids) for task in tasks)  # pads' rows are copies
    num_rows = min(sum(task.num_tapped_rows for task in tasks), math.ceil(tokens_at_once * most_rows_per_token))
    return 4 * num_rows * sum(tap_width(tap, model.arch) for tap in tasks[0].text.taps)


class EncodeTask(Task[EncodeResult]):
    input_key = 0  # see `find_repeats`

    def __init__(self, plan: EncodePlan, text: InputText, edits: TextEdits = NO_EDITS) -> None:
        model = plan.model
        self._plan = plan
        self._tokens = text.tokens
        self._outputs = [plan_output(plan, text) for plan_output in plan.outputs]
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._tensors: dict[str, Any] = {}
        self._repeats: list[EncodeTask] = []
        self.num_given = text.tokens.num_given
        self.num_unknown = model.tokenizer.count_unknown(text.tokens.ids)

        taps: set[str] = set()
        mean_rows = None
        reads_pads = False
        num_intermediate_values = 0
        for output in self._outputs:
            self._shapes |= output.shapes
            taps.update(output.taps)
            if output.mean_rows is not None:
                mean_rows = output.mean_rows
            reads_pads |= output.reads_pads
            num_intermediate_values += output.num_intermediate_values
        self.num_values = sum(map(math.prod, self._shapes.values()))

        encoder_input = EncoderInput(
            ids=text.tokens.ids,
            taps=taps,
            mean_rows=mean_rows,
            token_type_ids=text.tokens.type_ids,
            head_mask=text.head_mask,
            bias_scale=plan.bias_scale,
            bias_override=plan.bias_override,
            edits=edits.edits,
        )
        if text.key_mask is not None:
            encoder_input = apply_mask(
                encoder_input, text.key_mask, model.arch, plan.learned_bias, text.index, reads_pads=reads_pads
            )
        self.num_tapped_rows = len(encoder_input.ids if encoder_input.tap_rows is None else encoder_input.tap_rows)

        work = model.work.encoder(len(encoder_input.ids)) + model.work.host(self.num_values + num_intermediate_values)
        num_real = text.tokens.num_real
        super().__init__(text.index, encoder_input, num_real, work + edits.work)
        self.num_pads = len(text.tokens.ids) - num_real

    def identity(self) -> Hashable:
        """A key that is equal for two tasks of one request only if their tensors will be."""
        tokens = self._tokens
        arrays = [tokens.ids, tokens.type_ids, tokens.mask, self.text.head_mask]
        spans = None
        if self._plan.spans is not None:
            arrays.append(tokens.offsets)
            spans = tuple(map(tuple, self._plan.spans[self.index]))
        edits = tuple(map(id, self.text.edits))
        return (spans, edits, *(None if array is None else array.tobytes() for array in arrays))

    def add_repeat(self, repeat: "EncodeTask") -> None:
        """Give an equal task a copy of this one's tensors, in place of a step of its own."""
        self._repeats.append(repeat)
        self.add_work(self._plan.model.work.host(self.num_values // 4))  # copying a value is quicker than making one
        self.num_tokens += repeat.num_tokens
        self.num_pads += repeat.num_pads
        repeat.num_tokens = repeat.num_pads = 0
        repeat.step = None

    def after_encoder(self, activations: Activations) -> None:
        tensors = Tensors(self._shapes, self._plan.request.dtype, self.index)
        for output in self._outputs:
            output.make(activations, tensors)
        for repeat in self._repeats:
            repeat.finish({name: array.copy() for name, array in tensors.arrays.items()})
        self.finish(tensors.arrays)

    def finish(self, tensors: dict[str, Any]) -> None:
        self._tensors = tensors
        self.step = None

    def result(self) -> EncodeResult:
        tokens = self._tokens
        return EncodeResult(
            **vars(self._plan.model.tokenizer.describe(tokens)),
            truncated=tokens.truncated_range is not None,
            attention_mask=None if tokens.mask is None else tokens.mask.astype(int).tolist(),
            **self._tensors,
        )
