"""What all work in the decoder shares: a source's encoding, a KV cache, and steps that read the next tokens."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from t5serve.bundle.manifest import Decoding
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.tasks.task import DECODER, Result, Step, Task
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Activations, Floats, Integers
from t5serve.runtime.decoder import DecoderInput, DecoderOutput
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.kv_cache import KVCache
from t5serve_client.errors import Remedy


def decoding_of(model: LoadedBundle) -> Decoding:
    if model.manifest.decoding is None:
        if model.bias_tables and "decoder" not in model.bias_tables:
            raise RequestError("unsupported_output", "This model's checkpoint holds only an encoder.")
        remedy = Remedy("if its checkpoint has one, turn on {}", setting="decoder")
        raise RequestError("unsupported_output", "This bundle has no decoder.", remedy)
    return model.manifest.decoding


@dataclass(frozen=True)
class StepTokens:
    ids: Integers  # [m], the tokens to read
    scored_ids: Integers  # [m, any number], the next tokens whose log-probabilities are wanted


@dataclass(frozen=True)
class DecoderOptions:
    num_best: int = 0
    taps: Collection[str] = ()
    head_mask: Floats | None = None
    cross_head_mask: Floats | None = None
    only_differences: bool = False


class SequenceTask(Task[Result]):
    values_per_token = 0  # that numpy goes through for each token of a step

    def __init__(
        self,
        model: LoadedBundle,
        index: int,
        source: EncoderInput,
        max_length: int,
        options: DecoderOptions,
        edit_work: float = 0,
    ) -> None:
        """`max_length` is the most tokens that the decoder will read."""
        self.cache_tokens = len(source.ids) + max_length
        super().__init__(index, source, len(source.ids), model.work.encoder(len(source.ids)) + edit_work)
        self.num_given = len(source.ids)
        self.num_unknown = model.tokenizer.count_unknown(source.ids)
        self.model = model
        self.decoding = decoding_of(model)
        self.max_length = max_length
        self.options = options
        self.position = 0  # how many tokens the decoder has read
        self._tokens: StepTokens | None = None
        self._encoding: Floats | None = None
        self._cache: KVCache | None = None

        arch = self.decoding.architecture
        self.work += model.work.cross_keys_and_values(arch, len(source.ids))
        self.work += model.work.decoder(arch, max_length, self.cache_tokens)

        num_tensors = len(options.taps)  # on the host, with a row for each token
        cache_size = model.session.tuning.cache_tokens
        if cache_size is None:
            num_tensors += 2 * arch.num_layers
        elif self.cache_tokens > cache_size:
            cause = f"has up to {self.cache_tokens} tokens with its target, and the GPU's KV cache holds {cache_size}."
            raise RequestError("input_too_long", cause, "shorten the text or the target", index=index)
        self.held_bytes = 4 * (self.cache_tokens * num_tensors * arch.attention_width + len(source.ids) * arch.d_model)

    @abstractmethod
    def next_tokens(self) -> StepTokens | None:
        """What the next step reads and scores. None once the sequence has ended."""

    @abstractmethod
    def record(self, output: DecoderOutput) -> None: ...

    def after_encoder(self, activations: Activations) -> None:
        assert self.model.session.decoder is not None
        self._encoding = np.array(activations["encoding"])
        self._cache = self.model.session.decoder.open_cache(len(self._encoding), self.max_length)
        self._plan_step()

    def decoder_input(self) -> DecoderInput:
        assert self._tokens is not None and self._cache is not None
        return DecoderInput(
            cache=self._cache,
            position=self.position,
            ids=self._tokens.ids,
            encoding=self._encoding,
            scored_ids=self._tokens.scored_ids,
            **vars(self.options),
        )

    def after_decoder(self, output: DecoderOutput) -> None:
        """Take in the step's output, and set the next step."""
        assert self._tokens is not None
        self.position += len(self._tokens.ids)
        self._encoding = None
        self.record(output)
        self._plan_step()

    def release(self) -> None:
        if self._cache is not None:
            self._cache.release()
        self._cache = None
        self._encoding = None

    def _plan_step(self) -> None:
        self._tokens = self.next_tokens()
        if self._tokens is None:
            self.step = None
            return
        arch = self.decoding.architecture
        source_length = len(self.text.ids)
        num_new = len(self._tokens.ids)
        work = self.model.work.decoder(arch, num_new, source_length + self.position + num_new)
        if self.position == 0:
            work += self.model.work.cross_keys_and_values(arch, source_length)
        work += self.model.work.host(num_new * self.values_per_token)
        self.step = Step(DECODER, num_new, work)
