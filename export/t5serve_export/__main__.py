"""The exporter's process: `python -m t5serve_export JOB`, where JOB is an `ExportJob` as JSON.

Progress goes to standard error. If the export fails, the last line of standard output says why.
"""

import logging
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

from t5serve.bundle.folder import Bundle, is_bundle
from t5serve.bundle.manifest import FORMAT_VERSION
from t5serve.bundle.options import ExportJob, ExportUnavailable
from t5serve.errors import SetupError
from t5serve_export.checkpoint.loader import Checkpoint, fetch_checkpoint
from t5serve_export.progress import console, step
from t5serve_export.staging import check_replaceable, locked, staged


def run(job: ExportJob) -> None:
    output = job.output.resolve()
    check_replaceable(output)
    if is_bundle(Path(job.options.model)):
        write = partial(_migrate, Bundle.open(Path(job.options.model)))
    else:
        console.print(f"Exporting {job.options.model}")
        with step("Opening the checkpoint"):
            write = partial(_export, job, fetch_checkpoint(job.options))

    with locked(output):
        if not job.replace and is_bundle(output):
            return  # another process made it while this one waited
        with staged(output) as folder:
            write(folder)
    console.print(f"Wrote {output}")


def _export(job: ExportJob, checkpoint: Checkpoint, folder: Path) -> None:
    # These import torch, which a mistake in the options need not wait for.
    from t5serve_export.export import write_bundle
    from t5serve_export.memory import check_memory

    check_memory(checkpoint, job.options.precision, for_this_machine=not job.replace)
    found = write_bundle(job.options, checkpoint, folder).verification
    assert found is not None
    console.print(
        f"  Against transformers: largest error {found.max_encoding_error:.1e}, "
        f"mean token cosine {found.mean_token_cosine:.6f}"
    )


def _migrate(older: Bundle, folder: Path) -> None:
    console.print(f"Migrating {older.folder} from format {older.manifest.format_version} to {FORMAT_VERSION}")
    from t5serve_export.migration.migrate import migrate  # it imports torch

    migrate(older, folder)


def main() -> None:
    # The libraries' notices are about their own internals. The check catches what matters.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Unwind as for Ctrl-C, which removes the partial bundle.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(ExportJob.model_validate_json(sys.argv[1]))
    except (ExportUnavailable, OSError) as error:
        _fail(error, ExportJob.UNAVAILABLE)
    except SetupError as error:
        _fail(error, ExportJob.REFUSED)
    except KeyboardInterrupt:
        sys.exit("The export was interrupted.")


def _fail(error: Exception, status: int) -> None:
    print("\n" + " ".join(str(error).splitlines()))
    sys.exit(status)


if __name__ == "__main__":
    main()
