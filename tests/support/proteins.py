"""A tiny seeded checkpoint with ProtT5's vocabulary."""

import transformers

from tests.support.checkpoints import SIZES, seeded


def save_protein_t5(folder):
    """Each residue is one piece, which starts with a space. There is none for J."""
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{residue}" for residue in "ALGVSREDTIPKFQNYMHWCXBOUZ")]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(folder)
    seeded(transformers.T5EncoderModel, transformers.T5Config(**SIZES)).save_pretrained(folder)
    return folder
