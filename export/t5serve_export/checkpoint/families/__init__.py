"""The checkpoints that we can read, by the `model_type` in their config.json."""

from typing import Any

from t5serve.errors import SetupError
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


def find_family(config: dict[str, Any]) -> Family:
    name = str(config.get("model_type"))
    if name not in FAMILIES:
        raise SetupError(
            f"The architecture {name!r} (model_type in config.json) is not supported. "
            f"t5serve exports: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]
