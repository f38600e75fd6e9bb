"""The options of /encode, as flags. The engine checks their values, as it does a request's."""

import json
import re
from typing import Any

import click

from t5serve.flags import flag_name


def parse_indices(text: str) -> list[int]:
    return [int(index) for index in text.strip("[] ").replace(",", " ").split()]


def parse_hidden_states(text: str) -> bool | list[int]:
    return text.lower() in ("all", "true") or parse_indices(text)


def parse_factors(text: str) -> Any:
    factors = json.loads(text)
    if isinstance(factors, list) and str(factors).startswith("[[["):
        raise ValueError("give [layers][heads], which all records share")
    return factors


def _switch(name: str, help: str) -> click.Option:
    return click.Option([name], is_flag=True, default=None, help=help)


def _indices(name: str, help: str) -> click.Option:
    return click.Option([name], type=parse_indices, metavar="I,J", help=help)


def _choice(name: str, choices: list[str], help: str) -> click.Option:
    return click.Option([name], type=click.Choice(choices), help=help)


ENCODE_FLAGS = [
    _choice("--pooling", ["mean", "max", "first", "last", "model"], "One embedding for each record."),
    _switch("--normalize", "Scale each embedding to unit length."),
    _switch("--keep-encoding", "With --pooling, write the per-token encoding too."),
    _choice("--dtype", ["float32", "float16", "bfloat16"], "The type of the tensors.  [default: float32]"),
    click.Option(["--max-length"], type=click.IntRange(1), metavar="N", help="The most tokens in one text."),
    click.Option(["--truncate/--no-truncate"], default=None, help="Cut a longer text instead of rejecting it."),
    click.Option(["--prompt"], help="A prefix for every text.  [default: the checkpoint's]"),
    click.Option(["--prompt-name"], metavar="NAME", help="One of the checkpoint's prompts."),
    click.Option(["--pad-to"], type=click.IntRange(1), metavar="N", help="Pad every text. Needs --padding."),
    _choice("--padding", ["masked", "attended", "zeroed"], "masked: PixArt. attended: FLUX and SD3. zeroed: Wan."),
    _switch("--output-attentions", "The attention weights."),
    _switch("--output-position-bias", "The learned bias."),
    _switch("--output-qkv", "Queries, keys and values."),
    _switch("--output-head-stats", "Each head's entropy, distance, and weight by bucket."),
    click.Option(
        ["--output-hidden-states"],
        type=parse_hidden_states,
        is_flag=False,
        flag_value="all",
        metavar="[=I,J]",
        help="All hidden states, or these. 0 is the embeddings.",
    ),
    _indices("--layers", "The layers to write. Negative counts from the end.  [default: all]"),
    _indices("--heads", "The heads to write.  [default: all]"),
    _indices("--query-positions", "The rows of the attentions and of the bias to write.  [default: all]"),
    click.Option(["--head-mask"], type=parse_factors, metavar="JSON", help="[layers][heads] factors on the weights."),
    click.Option(
        ["--bias-scale"], type=parse_factors, metavar="JSON", help="A factor on the bias, or [layers][heads]."
    ),
]
OPTION_NAMES = [str(flag.name) for flag in ENCODE_FLAGS]


def in_terms_of_flags(message: str) -> str:
    """The engine words its remedies for one who sends JSON."""
    message = re.sub(r'"(\w+)": "(\w+)"', r"--\1 \2", message)
    message = re.sub(r'"(\w+)": true', r"--\1", message)
    for name in OPTION_NAMES:
        if "_" in name:  # the others are ordinary words too
            message = re.sub(rf"(--)?\b{name}\b", flag_name(name), message)
    return message.replace("Send --", "Add --")
