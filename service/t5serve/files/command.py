"""The `t5serve encode` command. It imports the job only once it runs, so that --help is quick."""

import sys
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from pydantic_settings import BaseSettings

from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.requests import EncodeRequest
from t5serve.errors import SetupError
from t5serve.files.options import OPTION_NAMES, explain_with_flags, parse_options
from t5serve.files.readers.options import ReaderOptions
from t5serve.flags import flag_name, flags, parse
from t5serve.settings import FROM_VARIABLES, ModelSettings
from t5serve_client.errors import Error

if TYPE_CHECKING:
    from t5serve.files.job import LocalModel, RemoteModel
    from t5serve.files.store import Mode

SOME_REJECTED = 3  # the exit status

ENCODE_FLAGS = [flag for flag in flags(EncodeRequest, has_variables=False) if flag.name in OPTION_NAMES]
SKIPPED_SETTINGS = [*OPTION_NAMES, *MonoT5.model_fields]  # what is a flag already, and what only reranking reads
MODEL_FLAGS = [flag for flag in flags(ModelSettings) if flag.name not in SKIPPED_SETTINGS]


class LocalSettings(BaseSettings, ModelSettings):
    """The command reads the variables that `serve` and `export` read, and so finds their cache."""

    model_config = FROM_VARIABLES


def _column_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def _delimiter(text: str) -> str:
    delimiter = "\t" if text.lower() in ("tab", r"\t") else text
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"{text!r} cannot separate fields. Give one character, such as ';', or the word tab.")
    return delimiter


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding. Give one such as windows-1252 or shift_jis.") from None
    return name


@click.command()
@click.argument("input", type=click.Path(exists=True, path_type=Path))
@click.option("--output", "-o", type=Path, required=True, help="A .parquet file, a .h5 file, or a folder.")
@click.option("--update", is_flag=True, help="The input has changed: encode what is new, and drop what is gone.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier output, or another job's unfinished one.")
@click.option("--text-column", metavar="NAME", help="Where a table has the text.  [default: text]")
@click.option("--id-column", metavar="NAME", help="Where it has the id.  [default: id, _id, or the record's number]")
@click.option("--keep-columns", type=_column_names, metavar="A,B", help="Copy these beside each record's tensors.")
@click.option("--no-header", is_flag=True, help="Columns count from 1: by default the id, and then the text.")
@click.option("--delimiter", type=_delimiter, metavar="C", help="What separates a table's fields, such as ';' or tab.")
@click.option("--quoting", type=click.Choice(["csv", "none"]), help="Whether quotation marks enclose a table's fields.")
@click.option("--encoding", type=_encoding, metavar="NAME", help="Without a byte order mark.  [default: UTF-8]")
@click.option("--alphabet", type=click.Choice(["protein"]), help="The FASTA file is protein, though it looks like DNA.")
@click.option("--model", help="A Hugging Face id, a checkpoint or a bundle.  [default: google-t5/t5-small]")
@click.option("--url", metavar="URL", help="A running server, in the place of --model.")
@click.option("--api-key", envvar="T5SERVE_API_KEY", metavar="KEY", help="The key of the server at --url.")
@click.option("--ray", is_flag=True, help="Run on Ray, with one model for each GPU or for each --threads CPUs.")
def encode(input: Path, output: Path, update: bool, overwrite: bool, **values: Any) -> None:
    """Encode every record of INPUT, and write the tensors to --output.

    INPUT is a .txt, .jsonl, .csv, .tsv, .parquet or .fasta file, which may be gzipped, or a folder of captions.

    The same command goes on after a kill, makes what is missing from the output, and tries the rejects again.
    Only --overwrite replaces an output that was changed or damaged.
    Refused records go to OUTPUT.rejects.jsonl, and make the exit status 3.
    """
    from t5serve.files.input import InputFile
    from t5serve.files.job import FileJob, run

    if update and overwrite:
        raise SetupError("--update keeps earlier results, and --overwrite discards them. Give one of the two.")
    mode: Mode = "update" if update else "overwrite" if overwrite else "resume"
    options = parse_options(values)
    given = {name: value for name, value in values.items() if value is not None and name not in OPTION_NAMES}
    reader_flags = given.keys() & {field.name for field in fields(ReaderOptions)}
    reader_options = ReaderOptions(**{name: given.pop(name) for name in reader_flags})
    model = _choose_model(options, **given)
    job = FileJob(InputFile.named(input, reader_options), output.expanduser().resolve(), model, options, mode)
    try:
        state = run(job)
    except Error as error:
        raise SetupError(error.subject + explain_with_flags(error)) from None
    if state.rejected:
        sys.exit(SOME_REJECTED)


encode.params += [*ENCODE_FLAGS, *MODEL_FLAGS]


def _choose_model(
    options: dict[str, Any], ray: bool, url: str | None = None, api_key: str | None = None, **model_options: Any
) -> "LocalModel | RemoteModel":
    from t5serve.files.job import LocalModel, RemoteModel

    if url is not None:
        if ray or model_options:
            flag = flag_name(next(iter(model_options), "ray"))
            raise SetupError(f"{flag} does not go with --url: the server has its own model.")
        return RemoteModel(url, api_key)

    if ray and not find_spec("ray"):
        raise SetupError("--ray needs Ray. Install t5serve[ray].")
    settings = parse(LocalSettings, model_options)
    longest = max(options.get("max_length", 0), options.get("pad_to", 0))
    if longest > settings.max_length:
        settings = settings.model_copy(update={"max_length": longest})
    return LocalModel(settings, on_ray=ray)
