"""Check that a served model is the one that a diffusion model needs, for `TextEncoder` and the ComfyUI node.

Wan's umT5 is as wide as FLUX's T5, and takes all of its ids. Served to FLUX, it would give wrong images and no error.
"""

from collections.abc import Callable

from t5serve_client.errors import Error
from t5serve_client.results import EncodeResult


def check_width(served_width: int, needed_width: int, remedy: str) -> None:
    if served_width != needed_width:
        cause = f"The served model's encodings are {served_width} wide, and the pipeline needs {needed_width}."
        raise Error(f"{cause} {remedy}", "wrong_model")


def check_vocabulary(result: EncodeResult, token_of_id: Callable[[int], str | None], remedy: str) -> None:
    """Raises unless each of the result's ids is the same token in the pipeline's tokenizer."""
    for id_, served in dict(zip(result.input_ids, result.tokens, strict=True)).items():
        expected = token_of_id(id_)
        is_byte = served.startswith("<0x")  # transformers has other names for ByT5's tokens
        if served != expected and not is_byte:
            difference = f"its id {id_} is {served!r}, and the pipeline's {expected!r}"
            raise Error(f"The served model has another vocabulary: {difference}. {remedy}", "wrong_model")
