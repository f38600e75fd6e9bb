import json

import pytest

from t5serve import Model
from tests.support.checkpoints import prose


@pytest.fixture(scope="package")
def model(tiny_bundle):
    with Model(tiny_bundle) as model:
        yield model


@pytest.fixture
def write_jsonl(tmp_path):
    def write_jsonl(records, name="input.jsonl"):
        lines = [json.dumps({"id": id, "text": text}) + "\n" for id, text in records]
        (tmp_path / name).write_text("".join(lines))
        return tmp_path / name

    return write_jsonl


@pytest.fixture
def texts():
    """By id. They are not in the order of their lengths, nor of their ids."""
    return {f"{seed * 7 % 40:03}": prose(1 + seed * 5 % 11, seed) for seed in range(40)}
