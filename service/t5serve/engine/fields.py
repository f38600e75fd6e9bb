"""The types and descriptions of the fields that requests are made of, for the engine's requests and the routes' own."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from t5serve_client.nested import size_of

T = TypeVar("T")

MAX_FACTORS = 2**20
MAX_CANDIDATES = 1024


def _whole_float_as_int(value: object) -> object:
    """Accept 100.0 for 100, as many programs write it."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _allow_whole_floats(value: object, check_ids: ValidatorFunctionWrapHandler) -> object:
    """Accept whole floats in a list of integers. It is checked as it is first: converting millions takes seconds."""
    try:
        return check_ids(value)
    except ValidationError as error:
        if not any(isinstance(detail["input"], float) for detail in error.errors()) or not isinstance(value, list):
            raise
    converted: list[object] = []
    for item in value:
        converted.append(list(map(_whole_float_as_int, item)) if isinstance(item, list) else _whole_float_as_int(item))
    return check_ids(converted)


def _few_enough_factors(value: object) -> object:
    """Refuse millions of numbers before pydantic checks each, which would hold the GIL for seconds."""
    if size_of(value) > MAX_FACTORS:
        raise ValueError(f"Input should have at most {MAX_FACTORS} numbers")
    return value


Integer = Annotated[int, BeforeValidator(_whole_float_as_int)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_float_as_int)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_float_as_int)]
# Any constraint makes pydantic read the string, and so refuse half of a surrogate pair.
String = Annotated[str, Field(min_length=0)]
# fail_fast: a million bad items make one error, not a million.
Many = Annotated[list[T], Field(fail_fast=True)]
NonEmpty = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Indices = Annotated[list[Integer], Field(min_length=1, max_length=1024, fail_fast=True)]
CharacterRange = Annotated[list[Integer], Field(min_length=2, max_length=2)]
CharacterRanges = Many[CharacterRange]
Ids = Annotated[NonEmpty[int] | NonEmpty[NonEmpty[int]], WrapValidator(_allow_whole_floats)]
Positions = Annotated[NonEmpty[int], WrapValidator(_allow_whole_floats)]
Factor = Annotated[float, Field(ge=-1000, le=1000, allow_inf_nan=False)]
FactorByHead = NonEmpty[NonEmpty[Factor]]
HeadMask = Annotated[FactorByHead | NonEmpty[FactorByHead], BeforeValidator(_few_enough_factors)]
BiasScale = Annotated[Factor | FactorByHead, BeforeValidator(_few_enough_factors)]
Bias = Annotated[float, Field(allow_inf_nan=False)]
BiasByHead = NonEmpty[NonEmpty[Bias]]
BiasOverride = Annotated[BiasByHead | NonEmpty[BiasByHead], BeforeValidator(_few_enough_factors)]
# Far above any model's own, and yet no later layer overflows float32.
Activation = Annotated[float, Field(ge=-1e9, le=1e9, allow_inf_nan=False)]
EditValues = NonEmpty[Activation] | NonEmpty[NonEmpty[Activation]]
Candidate = Integer | Annotated[str, Field(min_length=1, max_length=256)]
Candidates = Annotated[list[Candidate], Field(min_length=1, max_length=MAX_CANDIDATES, fail_fast=True)]
TopCount = Annotated[int, Field(ge=1, le=100), BeforeValidator(_whole_float_as_int)]
Site = Literal["residual", "head", "ffn"]
Pooling = Literal["mean", "max", "first", "last", "model"]
Dtype = Literal["float32", "float16", "bfloat16"]

TEXT = "One text or a list of texts. It is never cleaned or respaced, and may be empty."
TRUNCATE = "Truncate a longer text instead of refusing it. Default: false, or the server's --truncate."
PROMPT = 'A prefix for every text. Default: the checkpoint\'s. "" is none.'
PROMPT_NAME = "The name of one of the checkpoint's prompts, which /info lists."
OVERLAP = "The tokens that neighbouring windows share. Default: 0."
LAYERS = "The layers to return, in this order. Negative counts from the end. Default: all."
HEADS = "The heads to return, in this order. Negative counts from the end. Default: all."


def examples(*bodies: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": list(bodies)})


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    # The fields that can have an entry for each input, and how deeply the lists of one entry nest. An error in such an
    # entry names its input.
    entry_depths: ClassVar[dict[str, int]] = {}
