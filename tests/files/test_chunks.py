"""Chunks find their size, on a model whose time and results are made up."""

import numpy as np
import pytest

from t5serve.files.chunks import MAX_RECORDS, ChunkSize
from t5serve.files.records import ChunkResult, ModelOutput, Record


def sizes(texts, seconds_each, bytes_each):
    """The number of records that each chunk encodes. A text of over 1,000 characters is rejected in no time."""
    result = ModelOutput(False, 0, {"encoding": np.empty(bytes_each, np.uint8)})
    records = enumerate(Record("", text, "") for text in texts)
    size = ChunkSize()
    counts = []
    while chunk := size.take(records):
        encoded = [(record, result) for record in chunk.values() if len(record.text) <= 1000]
        size = size.adjusted(ChunkResult(encoded, {}), seconds_each * len(encoded))
        counts.append(len(encoded))
    return counts


@pytest.mark.parametrize(
    ("seconds_each", "bytes_each", "size"), [(0.1, 1, 20), (30, 1, 1), (0, 2**20, 64), (0, 1, MAX_RECORDS)]
)
def test_chunks_settle_at_two_seconds_or_at_their_bounds(seconds_each, bytes_each, size):
    found = sizes(["text"] * (30 + 6 * size), seconds_each, bytes_each)
    assert sum(found) == 30 + 6 * size
    assert found[-2] == size


@pytest.mark.parametrize("run_of_rejects", [["long " * 5000] * 200, (["long " * 5000] * 19 + ["text"]) * 10])
def test_quick_rejects_do_not_make_a_later_chunk_large(run_of_rejects):
    assert max(sizes(run_of_rejects + ["text"] * 2000, 0.1, 1)) == 20
