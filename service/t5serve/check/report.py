"""Run the cases on the device and on a reference, and print what was found."""

import resource
import sys
import time
from dataclasses import replace

import click
import numpy as np

from t5serve.bundle.folder import Bundle
from t5serve.check.cases import Case, Cases
from t5serve.errors import SetupError
from t5serve.runtime.cpu import Cpu
from t5serve.runtime.cuda import find_gpu
from t5serve.runtime.interface import Floats
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.probe import probe_error
from t5serve.runtime.session import Session, open_session

TIMED_LENGTH = 128
TIMED_SECONDS = 1.0


def check_host(bundle: Bundle, options: DeviceOptions) -> None:
    manifest = bundle.manifest
    assert manifest.probe is not None
    cases = Cases(bundle)
    session = open_session(bundle, options)
    is_cpu = session.provider == Cpu.provider
    click.echo(f"{manifest.model} in {manifest.precision}, on {_describe(session)}")

    results = {name: _run(name, case, session) for name, case in cases.by_name.items()}
    errors = {"transformers": probe_error(session, manifest.probe)}
    click.echo(f"Speed: {_tokens_a_second(session, cases):,.0f} tokens a second, one batch at a time")
    click.echo(f"Peak memory: {_host_peak() / 2**20:,.0f} MiB on the host")
    if not is_cpu:  # onnxruntime keeps the memory of its largest run
        used = find_gpu(options.device, manifest.precision).used_memory()
        click.echo(f"Peak memory: {used / 2**20:,.0f} MiB on the GPU, with what other processes hold there")
    del session  # the host may have room for only one model

    kernels = "stock" if is_cpu else "auto"
    reference = open_session(bundle, DeviceOptions(device="cpu", threads=options.threads, kernels=kernels))
    for name, case in cases.by_name.items():
        errors[name] = _largest_error(results[name], case(reference))
    click.echo(f"Errors against transformers' stored vectors, and against {_describe(reference)}:")
    _judge(errors, manifest.probe.tolerance)


def _describe(session: Session) -> str:
    return f"{session.provider} with {session.kernels} kernels"


def _run(name: str, case: Case, session: Session) -> list[Floats]:
    try:
        return case(session)
    except Exception as error:
        raise SetupError(f"The check of {name} does not run on {session.provider}: {error}") from None


def _largest_error(tensors: list[Floats], references: list[Floats]) -> float:
    """A tensor's error is its rows' mean distance from the reference's, as a share of their length."""
    errors = []
    for tensor, reference in zip(tensors, references, strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            distances = np.linalg.norm(tensor - reference, axis=1)
        errors.append(distances.mean() / np.linalg.norm(reference, axis=1).mean())
    return float(np.max(errors))  # NaN if any is


def _judge(errors: dict[str, float], limit: float) -> None:
    failed = []
    for name, error in errors.items():
        verdict = "ok"
        if not error <= limit:
            verdict = "FAILED"
            failed.append(name)
        click.echo(f"  {name:<14}{error:<10.1e}{verdict}")
    if failed:
        raise SetupError(
            f"This host gives wrong numbers: {', '.join(failed)} went over the limit of {limit:.0e}. "
            "Try another --precision or --device."
        )
    click.echo(f"All are within the limit of {limit:.0e}.")


def _tokens_a_second(session: Session, cases: Cases) -> float:
    text = replace(cases.text(TIMED_LENGTH), taps=())
    batch = [text] * max(1, session.tuning.max_batch_tokens // len(text.ids))
    _run("a full batch", lambda device: [device.encoder.run(batch)[0]["mean"]], session)  # also grows the arena
    num_tokens = 0
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < TIMED_SECONDS:
        session.encoder.run(batch)
        num_tokens += len(batch) * len(text.ids)
    return num_tokens / seconds


def _host_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
