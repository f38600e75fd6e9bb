"""The `t5serve` command."""

import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from t5serve.bundle import cache
from t5serve.bundle.options import ExportOptions
from t5serve.cache_command import cache as cache_commands
from t5serve.check.command import check
from t5serve.errors import SetupError
from t5serve.files.command import encode
from t5serve.flags import flags, parse
from t5serve.settings import ExportSettings, Settings, refuse_unknown_variables


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="t5serve")
def commands() -> None:
    """Serve a T5 encoder's per-token encodings, attention weights and position bias."""
    refuse_unknown_variables()


@commands.command(params=flags(Settings))
@click.argument("model", required=False)
def serve(**values: Any) -> None:
    """Serve MODEL: a Hugging Face id, a folder, a file of weights, or a bundle.

    The default is google-t5/t5-small. A checkpoint is exported on first use and cached. Each option is also a
    variable: --max-length is T5SERVE_MAX_LENGTH, and MODEL is T5SERVE_MODEL.
    """
    settings = parse(Settings, values)
    try:
        from t5serve.server import serve  # FastAPI and onnxruntime, which --help need not wait for

        serve(settings)
    except KeyboardInterrupt:  # a server that is told to stop has not failed
        logging.getLogger("t5serve").info("Stopped by a signal")


@commands.command(params=flags(ExportSettings))
@click.argument("model", required=False)
@click.option("--output", "-o", type=Path, metavar="DIR", help="The folder for the bundle.  [default: the cache]")
def export(output: Path | None, **values: Any) -> None:
    """Export MODEL: a Hugging Face id, a folder, a file of weights, or a bundle in an older format.

    The bundle is checked against transformers. Without --output it fills the cache that `serve` reads, unless the
    bundle is there, and prints its folder.
    """
    settings = parse(ExportSettings, values)
    if output is None:
        bundle = cache.find_bundle(settings.part(ExportOptions), settings.cache_dir)
        bundle.check_files()
        click.echo(bundle.folder)
    else:
        cache.export(settings.part(ExportOptions), output.expanduser())


commands.add_command(cache_commands)
commands.add_command(check)
commands.add_command(encode)


def main() -> None:
    # numpy's small products need no thread pool, and an idle one would spin on onnxruntime's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind as for Ctrl-C, which stops an export too
    try:
        commands(prog_name="t5serve")
    except (SetupError, OSError) as error:
        sys.exit(f"Error: {error}")
