"""The shapes of t5serve's own replies, for the OpenAPI schema. No tensor passes through them; tests hold them true."""

from dataclasses import MISSING, fields
from types import GenericAlias
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, create_model

from t5serve.errors import Code
from t5serve_client.results import BiasResult, DecodeResult, EncodeResult, Tensor, TokenizeResult

Matrix = list[list[float]]

MODEL: Any = Field(description="The model's name.", examples=["google-t5/t5-small"])
INTEGER_TENSORS = ("relative_positions", "buckets")


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid")


def _schema_of(result: Any) -> type[Schema]:
    """A result's schema. A field that is None in Python is absent in JSON, and a tensor is nested lists."""
    described: dict[str, Any] = {}
    for field in fields(result):
        shape, description = field.metadata["shape"], field.metadata["description"]
        if shape:
            description = f"`{shape}`. {description}"
        annotation = field.type if field.default is MISSING else get_args(field.type)[0]
        if annotation == Tensor:
            annotation = int if field.name in INTEGER_TENSORS else float
            for _ in range(shape.count("[")):
                annotation = GenericAlias(list, annotation)
        if field.default is MISSING:
            described[field.name] = (annotation, Field(description=description))
        else:
            described[field.name] = (annotation, Field(default_factory=list, description=description))
    return create_model(result.__name__, __base__=Schema, __doc__=result.__doc__, **described)


class Usage(Schema):
    tokens: int = Field(description="Of all inputs and targets, without pads.", examples=[3])


def _reply_of(name: str, result: Any) -> type[Schema]:
    results: Any = GenericAlias(list, _schema_of(result))
    return create_model(
        name,
        __base__=Schema,
        model=(str, MODEL),
        results=(results, Field(description="One for each input, in order.")),
        usage=(Usage, Field(description="What the request took.")),
    )


TokenizeReply = _reply_of("TokenizeReply", TokenizeResult)
EncodeReply = _reply_of("EncodeReply", EncodeResult)
DecodeReply = _reply_of("DecodeReply", DecodeResult)
BiasReply = _schema_of(BiasResult)


class Health(Schema):
    status: str = Field(description="Always `ok`.", examples=["ok"])


class ErrorDetails(Schema):
    message: str = Field(description="The cause, the limit and the remedy.")
    type: str = Field(description="OpenAI's name for this kind of error.", examples=["invalid_request_error"])
    param: str | None = Field(description="The field at fault.")
    code: Code = Field(description="For programs to act on.")
    index: int | None = Field(description="The input at fault.")


class ErrorReply(Schema):
    error: ErrorDetails = Field(description="Why the request was refused.")
