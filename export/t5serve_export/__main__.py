"""The exporter's process: `python -m t5serve_export JOB`, where JOB is an `ExportJob` as JSON.

Progress goes to standard error. If the export fails, the last line of standard output says why.
"""

import logging
import signal
import sys
import warnings

from t5serve.bundle.folder import is_bundle
from t5serve.bundle.source import ExportJob, ExportUnavailable
from t5serve.errors import SetupError
from t5serve_export.checkpoint.finding import fetch_checkpoint
from t5serve_export.progress import console, step
from t5serve_export.staging import check_replaceable, exclusive, staged


def run(job: ExportJob) -> None:
    output = job.output.resolve()
    check_replaceable(output)
    console.print(f"Exporting {job.source.model}")
    with step("Opening the checkpoint"):
        checkpoint = fetch_checkpoint(job.source)
    with exclusive(output):
        if not job.replace and is_bundle(output):
            return  # another process made it while this one waited
        with step("Loading transformers"):
            from t5serve_export.export import write_bundle
        with staged(output) as folder:
            manifest = write_bundle(job.source, checkpoint, folder)

    found = manifest.verification
    assert found is not None
    console.print(f"Wrote {output}")
    console.print(
        f"  Against transformers: largest error {found.max_encoding_error:.1e}, "
        f"mean token cosine {found.mean_token_cosine:.6f}"
    )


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
