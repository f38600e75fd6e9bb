"""Read a request's inputs by its options and the checkpoint's: the prompt, the length limit and the padding."""

from collections.abc import Iterator

from t5serve.bundle.manifest import Manifest, SentenceModel
from t5serve.engine.cost import ARRAY_BYTES_PER_TOKEN, Reserve
from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest, as_list
from t5serve.engine.text.ids import read_ids
from t5serve.engine.text.tokenizer import Tokenizer, Tokens
from t5serve.engine.text.windows import ADD_WINDOW, Window, WindowSplitter, options_against_windows, refuse_lone_overlap
from t5serve.errors import RequestError, raise_limit
from t5serve_client.errors import Remedy, brief

ADD_TRUNCATE = Remedy("add {}", "truncate", True)


class InputReader:
    def __init__(self, tokenizer: Tokenizer, manifest: Manifest, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self._arch = manifest.architecture
        self._tokenization = manifest.tokenization
        self._sentence = manifest.sentence or SentenceModel()
        self.max_length = min(limits.max_length, self._arch.max_length or limits.max_length)
        self.default_max_length = min(self.max_length, self._sentence.max_length or self.max_length)
        classifiers_limit = manifest.classifier.max_length if manifest.classifier else None
        self.max_pair_length = min(self.max_length, classifiers_limit or self.max_length)

    def read(
        self, request: EncodeRequest, prompt: str, reserve: Reserve | None, *, offers_windows: bool = False
    ) -> list[Tokens]:
        """Tokenize and pad the inputs, reserving memory for each: padded, it can take thousands of times its size."""
        if (request.text is None) == (request.input_ids is None):
            raise RequestError("invalid_value", 'Give either text or input_ids, as in {"text": "Hello"}.', param="text")
        if request.overlap is not None:
            refuse_lone_overlap()
        max_length = self._choose_max_length(request)
        if request.text is None:
            unpadded = self._from_ids(request, max_length)
        else:
            unpadded = self._from_texts(request, max_length, prompt, offers_windows)
        inputs = []
        for tokens in unpadded:
            if request.pad_to is not None:
                tokens = self._tokenizer.pad(tokens, request.pad_to)
            if reserve is not None:
                reserve(len(tokens.ids) * ARRAY_BYTES_PER_TOKEN)
            inputs.append(tokens)
        return inputs

    def read_windows(
        self, request: EncodeRequest, prompt: str, splitter: WindowSplitter
    ) -> Iterator[tuple[Tokens, list[Window]]]:
        """Each whole text, and its windows."""
        assert request.window is not None
        if request.text is None:
            raise RequestError("invalid_value", 'Give text, as in {"text": "Hello"}.', param="text")
        max_length = self._choose_max_length(request)
        if request.window > max_length:
            cause = f"window is {request.window}, above max_length, {max_length}, which each window is held to."
            raise RequestError("invalid_value", cause, "lower it", "leave max_length out", param="window")
        texts = as_list(request.text)
        self._limits.check_texts(texts, "text", prompt)
        for index, encoding in enumerate(self._tokenizer.split(texts, prompt)):
            ids = self._tokenizer.ids_of(encoding)
            if len(ids) == 0:
                raise _no_tokens(index)
            tokens = self._tokenizer.whole(encoding, ids, prompt)
            own = self._tokenizer.own_positions(encoding, tokens)
            num_others = len(ids) - (own.stop - own.start)
            if num_others >= request.window:
                cause = f"window is {request.window}, and the special tokens and any prompt take {num_others} of that."
                raise RequestError("invalid_value", cause, "raise it", param="window")
            yield tokens, splitter.split(index, len(ids), own, request.window - num_others)

    def prompt(self, request: EncodeRequest) -> str:
        name = request.prompt_name
        if request.input_ids is not None:
            if request.prompt or name:
                cause = "Token ids are used as given, so they take no prompt."
                raise RequestError("invalid_value", cause, param="prompt")
            return ""
        if name is None:
            return self._sentence.default_prompt if request.prompt is None else request.prompt
        if request.prompt is not None:
            raise RequestError("invalid_value", "Give prompt or prompt_name, not both.", param="prompt_name")
        prompts = self._sentence.prompts
        if name and name not in prompts:
            cause = f"This model has no prompt named {brief(name)}. It has: {', '.join(prompts) or 'none'}."
            remedy = Remedy("give the prefix itself as {}", option="prompt")
            raise RequestError("invalid_value", cause, remedy, param="prompt_name")
        return prompts.get(name, "")

    def longer_limit(self, max_length: int, padded: bool = False) -> list[Remedy]:
        """The way to a limit above `max_length`, if the model allows one."""
        if max_length < self.max_length:
            return [Remedy(f"raise {{}} (up to {self.max_length})", option="pad_to" if padded else "max_length")]
        if max_length != self._arch.max_length:
            return [raise_limit("max_length")]
        return []

    def _from_texts(
        self, request: EncodeRequest, max_length: int, prompt: str, offers_windows: bool
    ) -> Iterator[Tokens]:
        if request.token_type_ids is not None or request.attention_mask is not None:
            param = "token_type_ids" if request.token_type_ids else "attention_mask"
            raise RequestError("invalid_value", f"{param} goes with input_ids, not with text.", param=param)
        texts = as_list(request.text or "")
        self._limits.check_texts(texts, "text", prompt)
        truncate = self._limits.truncate if request.truncate is None else request.truncate
        for index, encoding in enumerate(self._tokenizer.split(texts, prompt)):
            ids = self._tokenizer.ids_of(encoding)
            if len(ids) == 0:
                raise _no_tokens(index)
            if len(ids) <= max_length:
                yield self._tokenizer.whole(encoding, ids, prompt)
            elif truncate and (truncated := self._tokenizer.truncate(encoding, ids, max_length, prompt)):
                yield truncated
            else:
                longer_limit = self.longer_limit(max_length, padded=request.pad_to == max_length)
                if prompt and (prompt_length := self._tokenizer.prompt_length(prompt)) >= max_length:
                    cause = f"The prompt leaves no room for a text: it takes {prompt_length} of {max_length} tokens."
                    raise RequestError("input_too_long", cause, "shorten it", *longer_limit, param="prompt")
                remedies = [] if truncate else [ADD_TRUNCATE, Remedy("split the text")]
                if offers_windows and not options_against_windows(request):
                    remedies.insert(1, ADD_WINDOW)
                raise _too_long(index, len(ids), max_length, [*remedies, *longer_limit], "text")

    def _from_ids(self, request: EncodeRequest, max_length: int) -> Iterator[Tokens]:
        for index, tokens in enumerate(read_ids(request, self._arch, self._tokenization.pad_id, self._limits)):
            if len(tokens.ids) > max_length:
                remedies = [Remedy("send fewer, since ids are never truncated")]
                remedies += self.longer_limit(max_length, padded=request.pad_to == max_length)
                raise _too_long(index, len(tokens.ids), max_length, remedies, "input_ids")
            yield tokens

    def _choose_max_length(self, request: EncodeRequest) -> int:
        if request.padding or request.pad_to:
            self._check_padding(request)
        for param in ("pad_to", "max_length", "window"):
            length = getattr(request, param)
            if length is not None and length > self.max_length:
                cause = f"{param} is {brief(length)}, above the limit of {self.max_length} positions."
                raise RequestError("invalid_value", cause, "lower it", *self.longer_limit(self.max_length), param=param)
        if request.max_length and request.pad_to and request.max_length > request.pad_to:
            cause = f"max_length is {request.max_length}, above pad_to, {request.pad_to}."
            raise RequestError("invalid_value", cause, "lower it", "leave it out", param="max_length")
        return request.max_length or request.pad_to or request.window or self.default_max_length

    def _check_padding(self, request: EncodeRequest) -> None:
        has_pads = request.pad_to is not None or request.attention_mask is not None
        if request.input_ids and request.padding in ("masked", "zeroed") and not has_pads:
            cause = f"padding is {request.padding!r}, and nothing says which of the ids are pads."
            remedies = (Remedy("add the tokenizer's {}", "attention_mask"), Remedy("pad them here with {}", "pad_to"))
            raise RequestError("invalid_value", cause, *remedies, param="attention_mask")
        if not (request.padding and has_pads):
            raise RequestError(
                "invalid_value",
                'Give both pad_to and padding: "attended" for FLUX and SD3, "masked" for PixArt, "zeroed" for Wan. '
                "A wrong guess would give wrong numbers of the right shape.",
                param="padding" if request.padding is None else "pad_to",
            )
        if request.pad_to is not None and self._tokenization.padding_side != "right":
            cause = f"This checkpoint pads on the {self._tokenization.padding_side}, and pad_to only pads on the right."
            raise RequestError("unsupported_output", cause, "leave out pad_to and padding", param="pad_to")


def _no_tokens(index: int) -> RequestError:
    return RequestError("invalid_value", "has no tokens.", "send some text", param="text", index=index)


def _too_long(index: int, length: int, max_length: int, remedies: list[Remedy], param: str) -> RequestError:
    cause = f"has {length} tokens, and the limit is {max_length}."
    return RequestError("input_too_long", cause, *remedies, param=param, index=index)
