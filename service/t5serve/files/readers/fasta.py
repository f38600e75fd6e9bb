"""Protein sequences in FASTA."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from t5serve.errors import SetupError
from t5serve.files.readers.lines import read_lines
from t5serve.files.readers.options import ReaderOptions
from t5serve.files.records import MAX_RECORD_LENGTH, TOO_LONG, Item, Record, Reject

COMMENT_MARKS = (";", "#", "!")  # those of the FASTA programs and of BLAST
NOT_A_RESIDUE = re.compile("[^A-Za-z]")
ONLY_RESIDUES = re.compile(r"[A-Za-z*-]+")

# Each of these is an amino acid too, but together they are under a third of an ordinary protein.
NUCLEOTIDES = "ACGTUN"
NUCLEOTIDE_SHARE = 0.9
MIN_LENGTH_TO_JUDGE = 50  # a short peptide may have these letters by chance
IS_NOT_PROTEIN = "looks like DNA or RNA. Translate it first or, if it is protein, add --alphabet protein."


def read_fasta(path: Path, options: ReaderOptions) -> Iterator[Item]:
    """A record's text is its residues, with nothing between them."""
    num_letters = num_nucleotides = 0
    for item in _read_sequences(path, options.encoding):
        if isinstance(item, Record) and options.alphabet is None:
            count = sum(map(item.text.upper().count, NUCLEOTIDES))
            num_letters += len(item.text)
            num_nucleotides += count
            if len(item.text) >= MIN_LENGTH_TO_JUDGE and count > NUCLEOTIDE_SHARE * len(item.text):
                item = item.reject(IS_NOT_PROTEIN)
        yield item
    if num_nucleotides > NUCLEOTIDE_SHARE * num_letters:
        raise SetupError(f"{path} {IS_NOT_PROTEIN}")


def _read_sequences(path: Path, encoding: str | None) -> Iterator[Item]:
    from Bio.SeqIO.FastaIO import SimpleFastaParser  # slow to load, and only this kind needs it

    header_numbers: deque[int] = deque()
    overlong: set[int] = set()  # the header's number, for each sequence that was not read to its end

    def lines() -> Iterator[str]:
        """Notes the headers' line numbers, which the parser does not keep."""
        length = None  # of the sequence so far
        for number, whole_line in enumerate(read_lines(path, encoding), start=1):
            line = whole_line.strip()
            if line.startswith(">"):
                header_numbers.append(number)
                length = 0
                yield line
            elif length is None:  # before the first header, anything but a sequence is a comment
                if ONLY_RESIDUES.fullmatch(line):
                    raise SetupError(f'Line {number} of {path} comes before any header, such as ">name".')
            elif line and not line.startswith(COMMENT_MARKS):
                length += len(whole_line)
                if length > MAX_RECORD_LENGTH:
                    overlong.add(header_numbers[-1])
                else:
                    yield line

    for header, sequence in SimpleFastaParser(lines()):  # type: ignore[no-untyped-call]
        number = header_numbers.popleft()
        yield _read_sequence(header, sequence, f"The sequence at line {number}", number in overlong)


def _read_sequence(header: str, sequence: str, location: str, is_overlong: bool) -> Item:
    if not header:
        return Reject(None, f'{location} has no name after its ">".')
    residues = "".join(sequence.split()).removesuffix("*")  # the stop codon
    record = Record(header.split()[0], residues, location)
    if is_overlong:
        return record.reject(TOO_LONG)
    if not record.text:
        return record.reject("has no residues.")
    if odd := NOT_A_RESIDUE.search(record.text):
        return record.reject(
            f"has {odd[0]!r} at position {odd.start() + 1}, which is no residue. Remove gaps and stops."
        )
    return record
