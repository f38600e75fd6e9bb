"""The options of /encode as flags, and the engine's errors in terms of those flags."""

from typing import Any

from pydantic import ConfigDict

from t5serve.engine.requests import EncodeRequest
from t5serve.errors import SetupError
from t5serve.flags import flag_name, parse
from t5serve_client.errors import Error, OptionValue, ServerError

# These have an entry for each input, which a flag cannot give.
PER_INPUT = ("text", "input_ids", "token_type_ids", "attention_mask", "spans", "edits")
OPTION_NAMES = [name for name in EncodeRequest.model_fields if name not in PER_INPUT]


class EncodeFlags(EncodeRequest):
    model_config = ConfigDict(strict=False)  # a flag gives a number as a string


def parse_options(values: dict[str, Any]) -> dict[str, Any]:
    """Check the flags that are options of /encode, and return those that were given."""
    given = {name: values[name] for name in OPTION_NAMES if values[name] is not None}
    if str(given.get("head_mask")).startswith("[[["):
        raise SetupError("--head-mask takes [layers][heads] factors, which all records share.")
    return parse(EncodeFlags, given).model_dump(include=set(given))


def explain_with_flags(error: Error) -> str:
    """Word an error for the command line. One about a record is the rest of a sentence that starts with its name."""
    format_setting = error.spell_setting if isinstance(error, ServerError) else flag_name
    message = error.explain(_format_flag, format_setting)
    if error.index is not None or error.param not in OPTION_NAMES:
        return message
    # The cause names options as a request does. A name with no underscore may also be a word, as "window" is.
    names = {error.param, *(name for name in OPTION_NAMES if "_" in name)}
    words = [flag_name(word) if word.rstrip(".,:") in names else word for word in message.split(" ")]
    message = " ".join(words)
    flag = flag_name(error.param)
    return message if flag in message else f"{flag}: {message}"


def _format_flag(option: str, value: OptionValue) -> str | None:
    if option not in OPTION_NAMES:
        return None
    return f"{flag_name(option)} {value}" if isinstance(value, str) else flag_name(option)
