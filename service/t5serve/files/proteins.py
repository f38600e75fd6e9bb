"""Spell a protein so that the model reads each residue as one token, and leave the other tokens out of the result."""

from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase

from t5serve.errors import SetupError
from t5serve.results import EncodeResult

STANDARD_RESIDUES = set("ACDEFGHIKLMNPQRSTVWY")
# ProtTrans' models, whose residues stand between spaces, have tokens for these, but were trained with X for them.
RARE_RESIDUES = set("UZOB")


@dataclass(frozen=True)
class Spelling:
    separator: str  # a space for ProtT5 and ProtBert, nothing for Ankh
    replacements: dict[int, str]  # for str.translate
    num_added_tokens: int  # the end token, and any prompt or start token

    def spell(self, residues: str) -> str:
        return self.separator.join(residues.translate(self.replacements))


def learn_spelling(encode: Callable[[list[str]], list[EncodeResult]]) -> Spelling:
    """Ask the model's tokenizer how it reads each letter, twice in a row."""
    for separator in ("", " "):
        results = encode([letter + separator + letter for letter in ascii_uppercase])
        known = {}
        for letter, result in zip(ascii_uppercase, results, strict=True):
            if len(residue_rows(result)) == 2 and not result.unknown_tokens:
                known[letter] = result
        if not known.keys() >= STANDARD_RESIDUES:
            continue
        replaced = set(ascii_uppercase) - known.keys()
        if separator:
            replaced |= RARE_RESIDUES
        replacements = {ord(letter): "X" for letter in replaced}
        return Spelling(separator, replacements, num_added_tokens=len(known["A"].tokens) - 2)
    raise SetupError(
        "This model does not read each residue as one token, so it is no protein model. "
        "For FASTA, use one such as Rostlab/prot_t5_xl_half_uniref50-enc."
    )


def residue_rows(result: EncodeResult) -> list[int]:
    """The tokens that come from the text. Those that the engine adds have the offsets [0, 0]."""
    assert result.offsets is not None
    return [row for row, (_, end) in enumerate(result.offsets) if end > 0]
