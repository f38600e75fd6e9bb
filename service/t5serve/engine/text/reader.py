"""Read a request's inputs by its options and the checkpoint's: the prompt, the length limit and the padding."""

from typing import cast

from t5serve.bundle.manifest import Manifest, SentenceModel
from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest, as_list
from t5serve.engine.text.tokenizer import Tokenizer, Tokens, TooLong
from t5serve.errors import RequestError, brief


class Inputs:
    def __init__(self, tokenizer: Tokenizer, manifest: Manifest, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._sentence = manifest.sentence or SentenceModel()
        self._table_length = manifest.architecture.max_length
        self.max_length = min(limits.max_length, self._table_length or limits.max_length)
        self.default_max_length = min(self.max_length, self._sentence.max_length or self.max_length)

    def read(self, request: EncodeRequest) -> list[Tokens]:
        """Not yet padded, since that can multiply a request's size, which is checked first."""
        if (request.text is None) == (request.input_ids is None):
            raise RequestError("invalid_value", 'Give either text or input_ids, as in {"text": "Hello"}.', "text")
        max_length, prompt = self._choose_max_length(request), self.prompt(request)
        try:
            if request.text is not None:
                texts = as_list(request.text)
                self._limits.check_texts(texts, prompt=prompt)
                truncate = self._limits.truncate if request.truncate is None else request.truncate
                return list(self._tokenizer.from_texts(texts, max_length, truncate, prompt))
            assert request.input_ids is not None
            ids = request.input_ids
            lists = cast(list[list[int]], [ids] if isinstance(ids[0], int) else ids)
            self._limits.check_count(len(lists), "input_ids")
            return self._tokenizer.from_ids(lists, max_length)
        except TooLong as error:
            remedy = "Ids are never cut: send fewer" if request.input_ids else 'Send "truncate": true, split the text'
            if max_length < self.max_length:
                remedy += f", or raise {'pad_to' if request.pad_to else 'max_length'} (up to {self.max_length})"
            elif max_length != self._table_length:
                remedy += ", or raise the server's --max-length"
            message = f"Input {error.index} has {error.length} tokens, and the limit is {max_length}. {remedy}."
            raise RequestError("input_too_long", message, "input_ids" if request.input_ids else "text") from None

    def prompt(self, request: EncodeRequest) -> str:
        prompts, name = self._sentence.prompts, request.prompt_name
        if request.input_ids is not None:
            if request.prompt or name:
                raise RequestError("invalid_value", "input_ids are used as given, so they take no prompt.", "prompt")
            return ""
        if name is None:
            return self._sentence.default_prompt if request.prompt is None else request.prompt
        if request.prompt is not None:
            raise RequestError("invalid_value", "Give prompt or prompt_name, not both.", "prompt_name")
        if name and name not in prompts:
            known = f"It has: {', '.join(prompts)}." if prompts else "It has none: send the prefix itself as prompt."
            raise RequestError("invalid_value", f"This model has no prompt named {brief(name)}. {known}", "prompt_name")
        return prompts.get(name, "")

    def _choose_max_length(self, request: EncodeRequest) -> int:
        if (request.pad_to is None) != (request.padding is None):
            raise RequestError(
                "invalid_value",
                'Give both pad_to and padding: "attended" for FLUX and SD3, "masked" for PixArt, "zeroed" for Wan. '
                "A wrong guess would give wrong numbers of the right shape.",
                "padding" if request.padding is None else "pad_to",
            )
        for param, length in (("pad_to", request.pad_to), ("max_length", request.max_length)):
            if length is not None and length > self.max_length:
                limit = f"the server's limit of {self.max_length}. Lower it, or raise the server's --max-length"
                if self.max_length == self._table_length:
                    limit = f"the {self.max_length} positions that this model has. Lower it"
                raise RequestError("invalid_value", f"{param} is {brief(length)}, above {limit}.", param)
        if request.max_length and request.pad_to and request.max_length > request.pad_to:
            message = f"max_length is {request.max_length}, above pad_to, {request.pad_to}. Lower it, or leave it out."
            raise RequestError("invalid_value", message, "max_length")
        return request.max_length or request.pad_to or self.default_max_length
