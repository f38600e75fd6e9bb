"""The exporter's process: `python -m t5serve_export JOB`, where JOB is a `t5serve.bundle.source.ExportJob` as JSON."""

import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from t5serve.bundle.folder import is_bundle
from t5serve.bundle.source import ExportJob
from t5serve.errors import SetupError
from t5serve_export.staging import check_replaceable, exclusive, staged

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def step(title: str) -> Iterator[None]:
    start = time.monotonic()
    with console.status(Text(title)):
        yield
    console.print(f"  {title}: {time.monotonic() - start:.1f} s")


def run(job: ExportJob) -> None:
    from t5serve_export.checkpoint.finding import fetch_checkpoint

    output = job.output.resolve()
    check_replaceable(output)
    console.print(f"Exporting {job.source.model}")
    checkpoint = fetch_checkpoint(job.source)  # shows its own progress bars
    with exclusive(output):
        if not job.replace and is_bundle(output):
            return  # another process made it while this one waited
        with step("Loading torch and transformers"):
            import transformers

            from t5serve_export.export import write_bundle

            transformers.logging.disable_progress_bar()
        with staged(output) as folder:
            manifest = write_bundle(job.source, checkpoint, folder, step)
    assert manifest.verification is not None
    console.print(
        f"Wrote {output}\n  Against transformers: largest error {manifest.verification.max_encoding_error:.1e}, "
        f"mean token cosine {manifest.verification.mean_token_cosine:.6f}"
    )


def main() -> None:
    # The libraries' notices are about their own internals. What matters to the user, the check catches.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, which removes the partial bundle
    try:
        run(ExportJob.model_validate_json(sys.argv[1]))
    except (SetupError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("The export was interrupted.")


if __name__ == "__main__":
    main()
