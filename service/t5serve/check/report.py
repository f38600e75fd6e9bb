"""Run the cases on the device and on a reference, and print what was found."""

import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import click
import numpy as np

from t5serve.bundle.folder import Bundle
from t5serve.check.cases import Case, Cases
from t5serve.errors import SetupError
from t5serve.runtime.arrays import Floats
from t5serve.runtime.cpu import Cpu
from t5serve.runtime.cuda import find_gpu
from t5serve.runtime.kernels import usable_kernels
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import Session, open_session, probe_error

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
    errors["at once"] = _error_at_once(cases, session, results)
    click.echo(f"Speed: {_tokens_a_second(session, cases):,.0f} tokens a second, one batch at a time")
    click.echo(f"Peak memory: {_host_peak() / 2**20:,.0f} MiB on the host")
    if not is_cpu:  # onnxruntime keeps the memory of its largest run
        used = find_gpu(options.device, manifest.precision).used_memory()
        click.echo(f"Peak memory: {used / 2**20:,.0f} MiB on the GPU, with what other processes hold there")
    reference_options = _other_arithmetic(session, options)
    del session  # the host may have room for only one model

    if reference_options is None:
        click.echo("The native kernels were not built, so there is nothing to compare the stock operators with.")
        click.echo("Errors against transformers' stored vectors, and against the same work alone:")
    else:
        reference = open_session(bundle, reference_options)
        for name, case in cases.by_name.items():
            errors[name] = _largest_error(results[name], case(reference))
        click.echo(f"Errors against transformers' stored vectors, the same work alone, and {_describe(reference)}:")
    _judge(errors, manifest.probe.tolerance)


def _other_arithmetic(session: Session, options: DeviceOptions) -> DeviceOptions | None:
    """A second way to compute the model on this host, if there is one."""
    if session.kernels != "stock":
        return DeviceOptions(device="cpu", threads=options.threads, kernels="stock")
    if session.provider != Cpu.provider or usable_kernels():
        return DeviceOptions(device="cpu", threads=options.threads, kernels="auto")
    return None


def _error_at_once(cases: Cases, session: Session, alone: dict[str, list[Floats]]) -> float:
    """The largest error when two threads repeat each short case, so that their runs meet on the device."""
    names = 2 * [name for name in cases.by_name if name != "lengths"]
    deadline = time.perf_counter() + TIMED_SECONDS

    def repeat(name: str) -> float:
        errors: list[float] = []
        while not errors or time.perf_counter() < deadline:
            errors.append(_largest_error(_run(name, cases.by_name[name], session), alone[name]))
        return float(np.max(errors))

    with ThreadPoolExecutor(len(names)) as threads:
        return float(np.max(list(threads.map(repeat, names))))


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
        with np.errstate(all="ignore"):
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
