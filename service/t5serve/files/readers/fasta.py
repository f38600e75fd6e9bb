"""Protein sequences in FASTA."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from Bio.SeqIO.FastaIO import SimpleFastaParser

from t5serve.errors import SetupError
from t5serve.files.readers.lines import read_lines
from t5serve.files.records import Item, Record, Reject

NOT_A_RESIDUE = re.compile("[^A-Za-z]")


def read_fasta(path: Path) -> Iterator[Item]:
    """A record's text is its residues, in capitals and with nothing between them."""
    header_numbers: deque[int] = deque()

    def lines() -> Iterator[str]:
        """Notes the headers' line numbers, which the parser does not keep."""
        has_header = False
        for number, line in enumerate(map(str.strip, read_lines(path)), start=1):
            if not line or line.startswith(";"):  # the format's comments
                continue
            if line.startswith(">"):
                header_numbers.append(number)
                has_header = True
            elif not has_header:
                raise SetupError(f'Line {number} of {path} comes before any header. A sequence starts with ">name".')
            yield line

    for header, sequence in SimpleFastaParser(lines()):  # type: ignore[no-untyped-call]
        yield _read_sequence(header, sequence, f"The sequence at line {header_numbers.popleft()}")


def _read_sequence(header: str, sequence: str, place: str) -> Item:
    if not header:
        return Reject(None, f'{place} has no name after its ">".')
    residues = "".join(sequence.split()).removesuffix("*")  # the stop codon
    record = Record(header.split()[0], residues.upper(), place)
    if not residues:
        return record.reject("has no residues.")
    if odd := NOT_A_RESIDUE.search(residues):
        return record.reject(
            f"has {odd[0]!r} at position {odd.start() + 1}, which is no residue. Remove gaps and stops."
        )
    return record
