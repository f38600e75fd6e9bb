"""Pool transformers' encodings with sentence-transformers' own modules, loaded from the checkpoint's files."""

from typing import Any

import torch
from torch import Tensor

from t5serve_export.checkpoint.sentence_modules import SentenceFiles


def pool_by_mean(encodings: Tensor, mask: Tensor) -> Tensor:
    """Pool a checkpoint that has no modules. `encodings` is [texts, n, d_model], and `mask` [texts, n]."""
    return (encodings * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def pool_by_modules(sentence: SentenceFiles, encodings: Tensor, mask: Tensor, prompt_length: int) -> Tensor:
    """Pool with sentence-transformers' modules. SentenceTransformer itself would also load the whole encoder."""
    from sentence_transformers.sentence_transformer import modules  # it takes seconds, and few checkpoints need it

    pooling = modules.Pooling.load(str(sentence.pooling_folder))
    if not sentence.model.pool_prompt:  # Instructor's files do not say so
        pooling.include_prompt = False
    pipeline = torch.nn.Sequential(pooling)
    for index, module in enumerate(sentence.model.modules):
        if module.kind == "dense":
            pipeline.append(modules.Dense.load(str(sentence.dense_files[index].parent)))
        else:
            pipeline.append(modules.Normalize())

    features = {"token_embeddings": encodings, "attention_mask": mask, "prompt_length": prompt_length}
    vectors: Tensor = pipeline.float().requires_grad_(False)(features)["sentence_embedding"]
    return vectors[:, : sentence.model.dimensions]


def count_prompt_tokens(tokenizer: Any, prompt: str) -> int:
    """A prompt's length as sentence-transformers counts it: with a start token, but without an end token."""
    ids = tokenizer(prompt).input_ids
    if ids[-1] in tokenizer.all_special_ids:
        return len(ids) - 1
    return len(ids)
