"""The outputs of /encode that pool a text's rows into vectors."""

import numpy as np

from t5serve.engine.outputs.plan import EncodePlan, InputText, OutputSpec, real_rows
from t5serve.engine.outputs.pooling import normalize
from t5serve.engine.outputs.tensors import Tensors
from t5serve.engine.requests import as_list
from t5serve.engine.text.spans import span_rows
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Activations, Integers
from t5serve_client.errors import Remedy


def embedding(plan: EncodePlan, text: InputText) -> OutputSpec:
    pooler = plan.pooler
    rows = _pooled_rows(plan, text)
    mean_rows = pooler.as_mean(rows)

    def make(activations: Activations, tensors: Tensors) -> None:
        if mean_rows is None:
            vectors = pooler.pool(activations["encoding"], [rows])
        else:
            vectors = activations["mean"][None]
        [vector] = pooler.apply_modules(vectors)
        tensors.write("embedding", normalize(vector) if plan.request.normalize else vector)

    taps = ["encoding"] if mean_rows is None else []
    return OutputSpec(shapes={"embedding": (pooler.width,)}, make=make, taps=taps, mean_rows=mean_rows)


def span_embeddings(plan: EncodePlan, text: InputText) -> OutputSpec:
    pooler = plan.pooler
    parts = _span_rows(plan, text)

    def make(activations: Activations, tensors: Tensors) -> None:
        vectors = pooler.apply_modules(pooler.pool(activations["encoding"], parts))
        tensors.write("span_embeddings", normalize(vectors) if plan.request.normalize else vectors)

    num_added = sum(rows.stop - rows.start for rows in parts) * plan.model.arch.d_model
    return OutputSpec(
        shapes={"span_embeddings": (len(parts), pooler.width)},
        make=make,
        taps=["encoding"],
        num_intermediate_values=num_added // 10,  # adding a value is far quicker than making one
    )


def layer_embeddings(plan: EncodePlan, text: InputText) -> OutputSpec:
    pooler = plan.pooler
    taps = plan.hidden_state_taps
    parts = [_pooled_rows(plan, text)] if plan.spans is None else _span_rows(plan, text)
    if len(parts) != 1:
        cause = f"has {len(parts)} spans, and pool_hidden_states pools one."
        raise RequestError("invalid_value", cause, "send the text once for each", param="spans", index=text.index)

    def make(activations: Activations, tensors: Tensors) -> None:
        by_tap = {tap: pooler.pool(activations[tap], parts) for tap in set(taps)}
        vectors = np.concatenate([by_tap[tap] for tap in taps])
        tensors.write("layer_embeddings", normalize(vectors) if plan.request.normalize else vectors)

    num_added = len(set(taps)) * text.tokens.num_real * plan.model.arch.d_model
    return OutputSpec(
        shapes={"layer_embeddings": (len(taps), pooler.pooled_width)},
        make=make,
        taps=taps,
        num_intermediate_values=num_added // 10,
    )


def _pooled_rows(plan: EncodePlan, text: InputText) -> Integers:
    num_skipped = plan.num_unpooled_tokens
    rows = real_rows(text, "pooling")[num_skipped:]
    if len(rows) == 0:
        cause = f"starts with the prompt's {num_skipped} tokens, which are not pooled and leave no others."
        remedies = [Remedy("shorten the prompt"), *_longer_limit(plan)]
        raise RequestError("invalid_value", cause, *remedies, param="prompt", index=text.index)
    return rows


def _span_rows(plan: EncodePlan, text: InputText) -> list[slice]:
    assert plan.spans is not None
    characters = as_list(plan.request.text or "")[text.index]
    return span_rows(text.index, characters, text.tokens, plan.spans[text.index], _longer_limit(plan))


def _longer_limit(plan: EncodePlan) -> list[Remedy]:
    request = plan.request
    limit = request.max_length or request.pad_to or plan.model.reader.default_max_length
    return plan.model.reader.longer_limit(limit, padded=request.pad_to == limit)
