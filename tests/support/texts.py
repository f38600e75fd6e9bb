"""Texts for property tests: odd spacing, other scripts, and special tokens spelled out."""

from hypothesis import strategies as st

from tests.support.checkpoints import WORDS

ODD = [" ", "  ", "\t", "\n", "\r\n", "\u00a0", "\u200b", "\ufeff", "\x00", "\x01", "\x85", "▁", "ﬁ", "e\u0301", "①"]
SCRIPTS = ["你好", "Привет", "مرحبا", "नमस्ते", "👩‍👩‍👧", "Straße"]
SPECIAL = ["</s>", "<pad>", "<unk>", "<extra_id_0>", "<extra_id_99>", "<extra_id_100>"]
TEXTS = st.lists(st.sampled_from(ODD + SCRIPTS + SPECIAL + WORDS[:8]) | st.text(max_size=8), max_size=12).map("".join)
