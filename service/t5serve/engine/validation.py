"""Turn a caller's fields into one of the request models, or say in one sentence what is wrong with them."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from t5serve.engine.requests import DecodeRequest, Edit, EncodeRequest
from t5serve.errors import RequestError
from t5serve_client.errors import brief
from t5serve_client.nested import nesting_depth

Request = TypeVar("Request", bound=BaseModel)


def validate(kind: type[Request], fields: Mapping[str, Any]) -> Request:
    for name in fields:
        if name not in kind.model_fields:
            raise _unknown_field(name, kind)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(error, fields, getattr(kind, "entry_depths", {})) from None


def _unknown_field(name: str, kind: type[BaseModel]) -> RequestError:
    if kind is DecodeRequest and name in EncodeRequest.model_fields:
        return RequestError("invalid_value", f"{name} goes with encode, not with decode.", "leave it out", param=name)
    known = list(kind.model_fields)
    param = name[:64].encode(errors="replace").decode()
    hint = f"The fields are: {', '.join(known)}."
    if close := difflib.get_close_matches(param.lower(), known, n=1):
        hint = f"Did you mean {close[0]}?"
    return RequestError("invalid_value", f"Unknown field {brief(name)}. {hint}", param=param)


def _explain(error: ValidationError, fields: Mapping[str, Any], entry_depths: Mapping[str, int]) -> RequestError:
    details = error.errors(include_url=False)
    field = str(details[0]["loc"][0])
    if field not in fields:
        return RequestError("invalid_value", f"{field} is required.", param=field)
    if field == "edits" and len(details[0]["loc"]) > 1:
        number = int(details[0]["loc"][1])
        return _explain_edit(number, fields["edits"][number])
    path, meant = _furthest([detail for detail in details if detail["loc"][0] == field])

    index = None
    subject = field + "".join(f"[{step}]" for step in path)
    if path and field in entry_depths and nesting_depth(fields[field]) > entry_depths[field]:
        index = path[0]
        subject = f"of {field}" + "".join(f", item {step}," for step in path[1:]).replace(",,", ",")

    if meant[0]["type"] == "string_unicode":
        cause = f"{subject} holds half of a surrogate pair, as an emoji does that was cut in two."
        return RequestError("invalid_body", cause, "cut texts between code points", param=field, index=index)
    cause = f"{subject} is {brief(meant[0]['input'])}, but {_rule(meant)}."
    return RequestError("invalid_value", cause, param=field, index=index)


def _explain_edit(index: int, edit: object) -> RequestError:
    """The error for a bad edit. It is validated again by itself, so that its fields are explained as any others."""
    error = RequestError("invalid_value", f"This is {brief(edit)}, not an object with a site, a layer, and set or add.")
    if isinstance(edit, dict):
        try:
            validate(Edit, edit)
        except RequestError as fault:
            error = fault
    error.param = "edits"
    error.edit = index
    return error


def _furthest(details: list[ErrorDetails]) -> tuple[list[int], list[ErrorDetails]]:
    """Of the errors of a union's members, those of the member that read furthest, which is the one meant."""
    paths = []
    for detail in details:
        paths.append([step for step in detail["loc"] if isinstance(step, int)])
    furthest = max(paths)
    meant = [detail for detail, path in zip(details, paths, strict=True) if path == furthest]
    of_the_right_type = [detail for detail in meant if not detail["type"].endswith("_type")]
    return furthest, of_the_right_type or meant


def _rule(details: list[ErrorDetails]) -> str:
    """Join pydantic's messages, such as "Input should be a valid list", into one rule."""
    rules: list[str] = []
    for detail in details:
        rule = detail["msg"].partition(" should ")[2].replace(" after validation", "")
        if not rule:
            return detail["msg"].lower()
        if rule not in rules:
            rules.append(rule)
    return f"it should {' or '.join(rules)}"
