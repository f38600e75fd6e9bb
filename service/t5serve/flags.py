"""Command-line flags made from a pydantic model, which then checks their values as it checks variables and requests."""

import json
from typing import Any, TypeVar

import click
from pydantic import BaseModel, ByteSize, ValidationError
from pydantic.fields import FieldInfo

from t5serve.errors import SetupError

Options = TypeVar("Options", bound=BaseModel)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def flags(options: type[BaseModel], has_variables: bool = True) -> list[click.Parameter]:
    """Make a flag for each field but `model`, which each command takes in its own way.

    Where a variable may switch an option on, the option also gets a flag that switches it off.
    """
    schemas = options.model_json_schema()["properties"]
    fields = {name: field for name, field in options.model_fields.items() if name != "model"}
    return [_flag(name, field, schemas[name], has_variables) for name, field in fields.items()]


def parse(options: type[Options], values: dict[str, Any]) -> Options:
    """Check the values of the flags that were given."""
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return options(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        origin = flag_name(name) if name in given else f"T5SERVE_{name.upper()}"
        cause = first["msg"].removeprefix("Value error, ")
        raise SetupError(f"{origin} cannot be {first['input']!r}. {cause}.") from None


def parse_indices(text: str) -> list[int]:
    return [int(index) for index in text.strip("[] ").replace(",", " ").split()]


def parse_all_or_indices(text: str) -> bool | list[int]:
    return text.lower() in ("all", "true") or parse_indices(text)


def _flag(name: str, field: FieldInfo, schema: dict[str, Any], has_variable: bool) -> click.Option:
    """A field's JSON schema says what kind of flag it is."""
    flag = flag_name(name)
    help = field.description
    match [kind for kind in schema.get("anyOf", [schema]) if kind.get("type") != "null"]:
        case [{"type": "boolean"}] if field.default is False and not has_variable:
            return click.Option([flag], is_flag=True, default=None, help=help)
        case [{"type": "boolean"}]:
            return click.Option([f"{flag}/{flag_name(f'no_{name}')}"], default=None, help=help)
        case [{"items": {"type": "integer"}}]:
            return click.Option([flag], type=parse_indices, metavar="I,J", help=help)
        case [{"type": "boolean"}, {"items": {"type": "integer"}}]:
            return click.Option(
                [flag], type=parse_all_or_indices, is_flag=False, flag_value="all", metavar="[=I,J]", help=help
            )
        case [*_, {"items": {"type": "array"}}]:
            return click.Option([flag], type=json.loads, metavar="JSON", help=help)
        case [{"enum": choices}]:
            metavar = "|".join(choices)
        case [{"type": "integer"}]:
            metavar = "N"
        case _:
            metavar = name.rpartition("_")[2].upper()
    if isinstance(field.default, ByteSize):
        help = f"{help}  [default: {field.default.human_readable()}]"
    elif field.default not in (None, []):
        help = f"{help}  [default: {field.default}]"
    return click.Option([flag], metavar=metavar, help=help)
