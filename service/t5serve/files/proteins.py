"""Format a protein so that the model reads each residue as one token, and leave the other tokens out of the result."""

from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase

from t5serve.errors import SetupError
from t5serve_client.results import EncodeResult

STANDARD_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"  # Foldseek's 3Di states have the same letters
# ProtTrans' models, whose residues stand between spaces, have tokens for these, but were trained with X for them.
RARE_RESIDUES = set("UZOB")
# ProstT5 reads amino acids in upper case and 3Di states in lower case, each after a token of its own.
AMINO_ACID_PROMPT = "<AA2fold> "
STRUCTURE_PROMPT = "<fold2AA> "

Encode = Callable[[list[str]], list[EncodeResult]]


@dataclass(frozen=True)
class ResidueFormat:
    separator: str  # a space for ProtT5 and ProtBert, nothing for Ankh
    replacements: dict[int, str]  # for str.translate
    reads_structures: bool

    def apply(self, residues: str) -> str:
        if not self.reads_structures:
            residues = residues.upper()
        return self.separator.join(residues.translate(self.replacements))

    def prompt(self, residues: str) -> str | None:
        if not self.reads_structures:
            return None
        return STRUCTURE_PROMPT if residues.islower() else AMINO_ACID_PROMPT

    def find_error(self, residues: str) -> str | None:
        if not self.reads_structures or residues.isupper():
            return None
        if not residues.islower():
            return "mixes cases, and this model reads upper case as amino acids and lower case as 3Di. Choose one."
        if odd := set(residues) - set(STANDARD_RESIDUES.lower()):
            return f"is in lower case, which this model reads as 3Di, and {min(odd)!r} is no 3Di state."
        return None


def detect_residue_format(encode: Encode) -> ResidueFormat:
    """Ask the model's tokenizer how it reads each letter."""
    for separator in ("", " "):
        known = _read_as_one_token(encode, ascii_uppercase, separator)
        if known >= set(STANDARD_RESIDUES):
            replaced = set(ascii_uppercase) - known
            if separator:
                replaced |= RARE_RESIDUES
            replacements = {ord(letter): "X" for letter in replaced}
            return ResidueFormat(separator, replacements, _reads_structures(encode, separator))
    raise SetupError(
        "This model does not read each residue as one token, so it is no protein model. "
        "For FASTA, use one such as Rostlab/prot_t5_xl_half_uniref50-enc."
    )


def residue_rows(result: EncodeResult) -> list[int]:
    """The tokens that come from the text. Those that the engine adds have the offsets [0, 0]."""
    assert result.offsets is not None
    return [row for row, (_, end) in enumerate(result.offsets) if end > 0]


def _read_as_one_token(encode: Encode, letters: str, separator: str) -> set[str]:
    """Each is tried twice in a row, since a tokenizer may join the two."""
    results = encode([letter + separator + letter for letter in letters])
    known = set()
    for letter, result in zip(letters, results, strict=True):
        if len(residue_rows(result)) == 2 and not result.unknown_tokens:
            known.add(letter)
    return known


def _reads_structures(encode: Encode, separator: str) -> bool:
    tokens = [AMINO_ACID_PROMPT.strip(), STRUCTURE_PROMPT.strip()]
    if not all(token in result.tokens for token, result in zip(tokens, encode(tokens), strict=True)):
        return False
    states = STANDARD_RESIDUES.lower()
    return _read_as_one_token(encode, states, separator) == set(states)
