"""The `t5serve` command."""

import os
import signal
import sys
from pathlib import Path
from typing import Any, TypeVar

import click
from pydantic import BaseModel, ByteSize, ValidationError

from t5serve.bundle import cache
from t5serve.bundle.source import ExportJob, Source
from t5serve.errors import SetupError
from t5serve.settings import ExportSettings, Settings

Options = TypeVar("Options", bound=BaseModel)


def flags(options: type[BaseModel]) -> list[click.Parameter]:
    """A flag for each field. pydantic parses the values, so that flags and variables accept the same."""
    made: list[click.Parameter] = []
    for name, field in options.model_fields.items():
        flag = name.replace("_", "-")
        if field.annotation is bool:
            made.append(click.Option([f"--{flag}/--no-{flag}"], default=None, help=field.description))
        elif name != "model":
            default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
            shown = "" if default is None else f"  [default: {default}]"
            metavar = name.rpartition("_")[2].upper()
            made.append(click.Option([f"--{flag}"], metavar=metavar, help=f"{field.description}{shown}"))
    return made


def parse(options: type[Options], values: dict[str, Any]) -> Options:
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return options(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        origin = f"--{name.replace('_', '-')}" if name in given else f"T5SERVE_{name.upper()}"
        cause = first["msg"].removeprefix("Value error, ")
        raise SetupError(f"{origin} cannot be {first['input']!r}. {cause}.") from None


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="t5serve")
def commands() -> None:
    """Serve a T5 encoder's per-token encodings, attention weights and position bias."""


@commands.command(params=flags(Settings))
@click.argument("model", required=False)
def serve(**values: Any) -> None:
    """Serve MODEL: a Hugging Face id, a checkpoint folder or a bundle (default: google-t5/t5-small).

    A checkpoint is exported on first use and cached. Each option is also a variable: --max-length is
    T5SERVE_MAX_LENGTH, and MODEL is T5SERVE_MODEL.
    """
    settings = parse(Settings, values)
    from t5serve.server import serve  # FastAPI and onnxruntime, which --help need not wait for

    serve(settings)


@commands.command(params=flags(ExportSettings))
@click.argument("model", required=False)
@click.option("--output", "-o", type=Path, metavar="DIR", help="The folder for the bundle.  [default: the cache]")
def export(output: Path | None, **values: Any) -> None:
    """Export MODEL, a Hugging Face id or a checkpoint folder, and check the bundle against transformers.

    Without --output it fills the cache that `serve` reads, unless the bundle is there, and prints its folder.
    """
    settings = parse(ExportSettings, values)
    if output is None:
        click.echo(cache.find_bundle(settings.part(Source), settings.cache_dir).folder)
    else:
        cache.export(ExportJob(source=settings.part(Source), output=output.expanduser(), replace=True))


def main() -> None:
    # numpy's small products need no thread pool, and an idle one would spin on onnxruntime's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind as for Ctrl-C, which stops an export too
    try:
        commands(prog_name="t5serve")
    except (SetupError, OSError) as error:
        sys.exit(f"Error: {error}")
