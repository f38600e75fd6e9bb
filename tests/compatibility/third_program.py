"""A user's program, written against the third release's manual. It writes down what it sees.

`python -m tests.compatibility.third_program`, run with 96780e3 installed, printed `format-3.json`, and the same commit
exported `format-3/`, or migrated it from `bundles/sentence`. Never edit those, or take anything out of this program:
a later release adds its own beside them.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch

import t5serve
from t5serve_client import TextEncoder
from tests.compatibility.program import LONG_TEXT, TEXT, TEXTS, plain

BUNDLES = Path(__file__).with_name("format-3")
PADDED = {"input_ids": [[5, 6, 7, 1], [8, 1, 0, 0]], "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]]}


def open_model(name):
    return t5serve.Model(str(BUNDLES / name), cache_dir=os.environ["T5SERVE_CACHE_DIR"], device="cpu", kernels="stock")


def use_model(name):
    """Every weight and table of a bundle shows in one of these results."""
    with open_model(name) as model:
        info = model.info()
        steering = {"site": "residual", "layer": -1, "positions": [0], "add": [0.5] * info["d_model"]}
        seen = {
            "encode": model.encode(TEXTS),
            "masked": model.encode(**PADDED, pooling="model", keep_encoding=True),
            "windows": model.encode(LONG_TEXT, window=20, overlap=2),
            "edited": model.encode("a", edits=[steering], output_head_outputs=True, layers=[-1], heads=[0]),
            "biased": model.encode("a", bias_override=[[1, 0, -1]] * info["num_heads"]),
            "tokens": model.tokenize(TEXT),
        }
        if info["decoder"]:
            seen["scored"] = model.decode(input_ids=[5, 6, 1], target_ids=[[7, 1], [8]], candidates=[5, 9])
        if info["reranker"] == "cross-encoder":
            seen["ranked"] = model.rerank("the cat", ["a museum", LONG_TEXT], raw_scores=True, window=30)
    return {name: plain(value) for name, value in seen.items()}


def use_text_encoder():
    with open_model("t5") as model:
        encoder = TextEncoder(model, dtype=torch.float32, device="cpu")
        output = encoder(**{name: torch.tensor(rows) for name, rows in PADDED.items()}, output_hidden_states=True)
    return {"encoding": output[0].tolist(), "hidden": output.hidden_states[1].tolist(), "width": encoder.config.d_model}


PARTS = {
    **{folder.name: partial(use_model, folder.name) for folder in sorted(BUNDLES.iterdir())},
    "text encoder": use_text_encoder,
}

if __name__ == "__main__":
    json.dump({name: part() for name, part in PARTS.items()}, sys.stdout, separators=(",", ":"))
