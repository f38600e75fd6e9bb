"""Load a model: from its name to an engine that is checked and warm."""

import logging

from t5serve.bundle.cache import find_bundle
from t5serve.bundle.options import ExportOptions
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.mono_t5 import MonoT5
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import check_device, check_probe, open_session
from t5serve.settings import ModelSettings

log = logging.getLogger("t5serve")


def open_engine(settings: ModelSettings, limits: Limits) -> Engine:
    """A caller that serves nobody else passes `Limits.in_process(settings)`."""
    check_device(settings.device, settings.precision)
    bundle = find_bundle(settings.part(ExportOptions), settings.cache_dir)
    manifest = bundle.manifest
    session = open_session(bundle, settings.part(DeviceOptions))
    if manifest.probe:
        check_probe(session, manifest.probe)
    log.info(
        "Loaded %s (%s, %s, %s kernels, %d threads)",
        *(manifest.model, manifest.precision, session.provider, session.kernels, session.threads),
    )
    return Engine(bundle, session, limits, settings.part(MonoT5))
