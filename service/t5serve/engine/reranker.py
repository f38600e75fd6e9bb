"""Whether a model can rerank. Any T5 with a decoder gives scores, but they mean something only if it was trained to."""

from dataclasses import dataclass

import numpy as np

from t5serve.engine.loaded import LoadedBundle
from t5serve.errors import SetupError
from t5serve.runtime.arrays import Integers
from t5serve.runtime.encoder import EncoderInput
from t5serve_client.errors import Remedy, brief

# Two documents that answer their query, and two that do not.
SAMPLE_PAIRS = (
    ("When does the ferry leave?", "The ferry leaves the harbour at nine."),
    ("When does the ferry leave?", "Honey keeps for many years."),
    ("what do bees eat", "Bees feed on nectar and pollen."),
    ("what do bees eat", "The bridge was closed for repairs."),
)
# A reranker answers with one of its labels nearly always, and another model nearly never.
LEAST_SHARE_OF_LABELS = 0.5


@dataclass(frozen=True)
class NoReranker:
    """Why /rerank is refused."""

    cause: str
    remedies: tuple[Remedy, ...] = ()


def label_ids(model: LoadedBundle) -> list[int | None]:
    """The two labels' ids. A number is an id, unless that is a special token's: the labels 1 and 2 are text."""
    tokenizer = model.target_tokenizer
    assert tokenizer is not None
    ids: list[int | None] = []
    for label in model.mono_t5.rerank_labels.split(","):
        if label.isdecimal() and tokenizer.is_ordinary_id(int(label)):
            ids.append(int(label))
        else:
            ids.append(tokenizer.single_token(label))
    return ids


def why_no_reranker(model: LoadedBundle) -> NoReranker | None:
    """None if the model can rerank. This tries a T5 on sample pairs, unless the user gave labels or a template."""
    method = model.mono_t5
    if model.manifest.reranker == "cross-encoder":
        return None
    if model.manifest.reranker is None:
        has_decoder_weights = "decoder" in model.bias_tables
        cause = "This model cannot rerank: that needs a BERT cross-encoder, or a T5 with its decoder."
        return NoReranker(cause, (Remedy("turn on {}", setting="decoder"),) if has_decoder_weights else ())
    labels = label_ids(model)
    if None in labels:
        assert model.target_tokenizer is not None
        label = method.rerank_labels.split(",")[labels.index(None)]
        pieces = model.target_tokenizer.list_pieces(label)
        cause = f"The label {brief(label)} is not one token of this model: it is written as {pieces}."
        return NoReranker(cause, (Remedy("give another word, or a piece's id, in {}", setting="rerank_labels"),))
    if labels[0] == labels[1]:
        cause = f"The labels {brief(method.rerank_labels)} are the same token of this model."
        return NoReranker(cause, (Remedy("change {}", setting="rerank_labels"),))
    if method.model_fields_set:
        return None
    share = _share_of_labels(model, np.array(labels))
    if share >= LEAST_SHARE_OF_LABELS:
        return None
    cause = (
        f"This model is no reranker: asked whether sample documents are relevant, it gives {share:.1%} of its "
        f"answer's probability to the labels {brief(method.rerank_labels)}, so its scores would mean little."
    )
    own_labels = Remedy("give this one's own labels in {}", setting="rerank_labels")
    return NoReranker(cause, (Remedy("serve a monoT5 model or a cross-encoder"), own_labels))


def _share_of_labels(model: LoadedBundle, labels: Integers) -> float:
    """The probability that the decoder's first token is one of the labels, averaged over the sample pairs."""
    assert model.manifest.decoding is not None
    prompts = []
    for query, document in SAMPLE_PAIRS:
        before, after = model.mono_t5.around_document(query)
        prompts.append(before + document + after)
    id_lists = [model.tokenizer.ids_of(encoding) for encoding in model.tokenizer.split(prompts)]
    texts = [EncoderInput(ids) for ids in id_lists]
    try:
        logprobs = model.session.score_first_tokens(texts, model.manifest.decoding.start_id, labels)
    except Exception as error:  # this is the decoder's first run, where a lack of memory shows
        raise SetupError(f"The decoder does not run on {model.session.provider}: {error}") from None
    return float(np.exp(logprobs).sum() / len(texts))
