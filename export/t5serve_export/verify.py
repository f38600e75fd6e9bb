"""Check a new bundle against transformers, through the code that will serve it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForTextEncoding

from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest
from t5serve.errors import RequestError, SetupError
from t5serve.runtime.bundle import Bundle
from t5serve.runtime.manifest import Verification
from t5serve.runtime.session import Session
from t5serve.runtime.similarity import cosines
from t5serve_export.checkpoint import Checkpoint

TOLERANCE = 1e-4

PROSE = (
    "The ferry left the harbour at 6:45, twenty minutes late, with a cargo of slate and three bicycles. "
    "Nobody on board could say why the lighthouse had been painted green. Its keeper, who had studied "
    "chemistry in Lyon before the war, kept a record of every storm since 1952 and sold honey to visitors. "
    "How much does a kilogram of copper cost today? Prices rose by 12% in March, then fell again when "
    "the new mine opened. Proteins fold within microseconds, although predicting their shape took decades. "
    "Der Zug nach Basel fährt heute von Gleis neun. Please return the signed form (both pages) by Friday! "
)
# One token, a padded batch, and a text that takes several tiles. None has the traced length.
TEXTS = ["", "Is  the\tbridge open?", PROSE[:200], PROSE[200:], PROSE * 5]


@dataclass(frozen=True)
class Expected:
    input_ids: list[int]
    encoding: NDArray[np.float32]
    attentions: NDArray[np.float32]  # of the first and the last layer


def run_reference(checkpoint: Checkpoint, tokenizer: Any) -> list[Expected]:
    model = AutoModelForTextEncoding.from_pretrained(
        checkpoint.folder, attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
    )
    expected = []
    for input_ids in tokenizer(TEXTS).input_ids:
        with torch.inference_mode():
            output = model(torch.tensor([input_ids]), output_attentions=True)
        attentions = torch.cat([output.attentions[0], output.attentions[-1]])
        expected.append(Expected(input_ids, output.last_hidden_state[0].numpy(), attentions.numpy()))
    return expected


def verify(bundle: Bundle, expected: list[Expected]) -> Verification:
    request = EncodeRequest(text=TEXTS, output_attentions=True, layers=[0, -1])
    limits = Limits(max_length=16384, max_response_bytes=2**40)
    with Engine(bundle, Session(bundle, "cpu"), limits) as engine:
        try:
            results = engine.encode(request).result()
        except RequestError as error:
            raise SetupError(f"The exported model does not run. {error}") from None
    if [result["input_ids"].tolist() for result in results] != [text.input_ids for text in expected]:
        raise SetupError("The exported tokenizer gives other ids than transformers does.")

    ours = np.concatenate([result["encoding"] for result in results])
    theirs = np.concatenate([text.encoding for text in expected])
    verification = Verification(
        method="onnxruntime on the CPU, against transformers in fp32",
        lengths=[len(text.input_ids) for text in expected],
        max_encoding_error=np.abs(ours - theirs).max(),
        max_attention_error=max(
            np.abs(result["attentions"] - text.attentions).max() for result, text in zip(results, expected, strict=True)
        ),
        mean_token_cosine=cosines(ours, theirs).mean(),
    )
    # float32's rounding error grows with the values, and some checkpoints' encodings are far above 1.
    scale = max(1.0, np.abs(theirs).max())
    if not (verification.max_encoding_error <= TOLERANCE * scale and verification.max_attention_error <= TOLERANCE):
        raise SetupError(
            f"The exported model differs from transformers by {verification.max_encoding_error:.1e} in its "
            f"encodings and {verification.max_attention_error:.1e} in its attention weights; "
            f"the limit is {TOLERANCE:.0e}."
        )
    return verification
