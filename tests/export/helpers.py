"""Compare a checkpoint in some form with the transformers model that it should equal."""

import json
import tempfile
from pathlib import Path

import pytest
import torch

from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from t5serve_export.checkpoint.loader import fetch_checkpoint
from t5serve_export.checkpoint.weights import stack_weights
from tests.support.checkpoints import prose, train_spiece
from tests.support.reference import assert_close, plain_reference
from tests.support.serving import encode, in_process

TEXTS = ["", "Hello world", prose(200)]


def open_checkpoint(model, **options):
    return fetch_checkpoint(ExportOptions(model=str(model), **{name: str(value) for name, value in options.items()}))


def export_error(model, **options):
    """The message with which an export stops before it writes any weights."""
    with pytest.raises(SetupError) as raised:
        checkpoint = open_checkpoint(model, **options)
        stack_weights(checkpoint, "decoder" if checkpoint.decoding else "encoder")
    message = str(raised.value)
    assert "\n" not in message and len(message) < 500
    return message


def assert_read_as(checkpoint, model):
    """Assert that a checkpoint has the architecture and weights of `model`. This needs no export."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        train_spiece(Path(folder))
        plain = open_checkpoint(folder, decoder=checkpoint.decoding is not None)
        assert (checkpoint.architecture, checkpoint.decoding) == (plain.architecture, plain.decoding)
        for stack in ["encoder", "decoder"] if plain.decoding else ["encoder"]:
            ours = {name: weight.float() for name, weight in stack_weights(checkpoint, stack).items()}
            torch.testing.assert_close(ours, dict(stack_weights(plain, stack)), atol=1e-6, rtol=1e-6)


def assert_serves(bundle, encoder):
    """Assert that a bundle encodes TEXTS as `encoder` does, and return the results."""
    encoder.set_attn_implementation("eager")
    with in_process(bundle) as client:
        results = encode(client, text=TEXTS, output_attentions=True)
    for result in results:
        expected = plain_reference(encoder, result["input_ids"])
        assert_close(result["encoding"], expected["encoding"])
        assert_close(result["attentions"], expected["attentions"])
    return results


def edit_json(path, **entries):
    """Set entries in a JSON file. One that is None is removed."""
    content = json.loads(path.read_text()) if path.exists() else {}
    content = {name: value for name, value in (content | entries).items() if value is not None}
    path.write_text(json.dumps(content))
