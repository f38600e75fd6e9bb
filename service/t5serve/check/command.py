"""The `t5serve check` command. It imports onnxruntime only once it runs, so that --help is quick."""

from typing import Any

import click
from pydantic_settings import BaseSettings

from t5serve.flags import flags, parse
from t5serve.runtime.options import DeviceOptions
from t5serve.settings import FROM_VARIABLES, BundleSettings


class CheckSettings(BaseSettings, DeviceOptions, BundleSettings):
    model_config = FROM_VARIABLES


@click.command(params=flags(CheckSettings))
@click.argument("model", required=False)
def check(**values: Any) -> None:
    """Prove that MODEL gives the right numbers on this host, and print its speed and memory.

    A GPU is compared with the CPU, and the CPU's native kernels with onnxruntime's stock operators. Encoding, decoding
    and reranking also run at once, and each is compared with itself alone. The exit status is 1 if any differ.
    """
    settings = parse(CheckSettings, values)
    from t5serve.bundle.cache import find_bundle
    from t5serve.bundle.options import ExportOptions
    from t5serve.check.report import check_host
    from t5serve.logs import configure_logging
    from t5serve.runtime.session import check_device

    configure_logging("text")
    check_device(settings.device, settings.precision)
    check_host(find_bundle(settings.part(ExportOptions), settings.cache_dir), settings.part(DeviceOptions))
