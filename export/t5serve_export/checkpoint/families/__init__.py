"""The checkpoints that we can read, by the `model_type` in their config.json."""

import re
from typing import Any

from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint.families import bert, marian, t5
from t5serve_export.checkpoint.families.family import Family

FAMILIES = {
    "t5": t5.family("T5"),
    "mt5": t5.family("MT5"),
    "umt5": t5.family("UMT5"),
    "bert": bert.BERT,
    "mpnet": bert.MPNET,
    "marian": marian.MARIAN,
}
SUPPORTED_QUANTIZATIONS = "weights in 32 or 16 bits, fp8, ComfyUI's scaled fp8, and GGUF"
# Entries of any family's config that make it another model than the one we would build.
UNSUPPORTED_ENTRIES = {
    "auto_map": "the model needs code of its own, which t5serve never runs",
    "quantization_config": f"the model is quantized, and t5serve reads only {SUPPORTED_QUANTIZATIONS}",
    "is_decoder": "its attention looks only backwards, and t5serve serves encoders",
}


def find_family(config: dict[str, Any]) -> Family:
    name = str(config["model_type"])
    if name not in FAMILIES:
        raise SetupError(
            f"The architecture {name!r} (model_type in config.json) is not supported. "
            f"t5serve exports: {', '.join(FAMILIES)}."
        )
    for entry, reason in UNSUPPORTED_ENTRIES.items():
        if config.get(entry):
            raise SetupError(f"config.json sets {entry}: {reason}.")
    return FAMILIES[name]


def model_type_of(config: dict[str, Any]) -> str | None:
    """The config's `model_type`. Early configs have none, but most name the class that saved them."""
    if config.get("model_type"):
        return str(config["model_type"])
    for class_name in config.get("architectures") or []:
        # Such as T5EncoderModel, T5WithLMHeadModel, BertForMaskedLM or MarianMTModel.
        match = re.fullmatch(r"(\w+?)(For\w+|(Encoder|WithLMHead|MT)?Model)", class_name)
        if match:
            return match[1].lower()
    return None


def with_model_type(config: dict[str, Any]) -> dict[str, Any]:
    model_type = model_type_of(config)
    if model_type is None:
        raise SetupError(
            "config.json has no model_type, so the architecture is unknown. "
            f'Add one, such as "model_type": "t5". t5serve exports: {", ".join(FAMILIES)}.'
        )
    if not config.get("model_type"):
        progress.note(f"config.json has no model_type. It is taken as {model_type}, from its architectures.")
    return config | {"model_type": model_type}
