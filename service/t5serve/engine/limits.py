"""What one request may ask of the engine."""

from typing import Self

from pydantic import BaseModel, ByteSize, Field, PositiveInt

from t5serve.errors import RequestError, raise_limit

MIB = 2**20
UNLIMITED = 2**60


class TextLimits(BaseModel):
    max_length: PositiveInt = Field(2048, description="Tokens in one text.")
    truncate: bool = Field(False, description="Truncate longer texts, unless a request says otherwise.")


class Limits(TextLimits):
    """Adds the limits that protect a server from its callers."""

    max_inputs: PositiveInt = Field(2048, description="Texts in one request.")
    max_text_bytes: ByteSize = Field(ByteSize(MIB), gt=0, description="One text, in UTF-8.")
    max_body_bytes: ByteSize = Field(ByteSize(16 * MIB), gt=0, description="One request's body.")
    max_response_bytes: ByteSize = Field(ByteSize(256 * MIB), gt=0, description="The tensors of one reply.")
    max_queue_tokens: PositiveInt = Field(32768, description="Tokens that may wait before requests get 429.")
    max_inflight_bytes: ByteSize = Field(
        ByteSize(512 * MIB), gt=0, description="All bodies and replies in flight, before requests get 429."
    )

    @classmethod
    def in_process(cls, text_limits: TextLimits) -> Self:
        """Lift the server's limits, for a caller who has the engine to itself."""
        lifted = dict.fromkeys(cls.model_fields, UNLIMITED)
        kept = text_limits.model_dump(include=set(TextLimits.model_fields))
        return cls.model_validate(lifted | kept)

    def check_count(self, num_inputs: int, param: str) -> None:
        if num_inputs > self.max_inputs:
            cause = f"There are {num_inputs} inputs, and the limit is {self.max_inputs}."
            remedies = ("send them in several requests", raise_limit("max_inputs"))
            raise RequestError("too_many_inputs", cause, *remedies, param=param)

    def check_texts(self, texts: list[str], param: str, prefix: str = "", prefix_param: str = "prompt") -> None:
        """Check the texts' sizes before tokenizing, which reads even a truncated text whole. Each gets `prefix`."""
        self.check_count(len(texts), param)
        prefix_size = len(prefix.encode())
        if prefix_size > self.max_text_bytes:
            cause = f"The {prefix_param} has {prefix_size} bytes, and the limit is {self.max_text_bytes}."
            raise RequestError("input_too_long", cause, "shorten it", raise_limit("max_text_bytes"), param=prefix_param)
        for index, text in enumerate(texts):
            size = prefix_size + len(text.encode())
            if size > self.max_text_bytes:
                cause = f"has {size} bytes, and the limit is {self.max_text_bytes}, even if it is truncated."
                remedies = ("split the text", raise_limit("max_text_bytes"))
                raise RequestError("input_too_long", cause, *remedies, param=param, index=index)
        repeated_size = prefix_size * len(texts)
        if repeated_size > self.max_body_bytes:
            cause = (
                f"Put before every text, the {prefix_param} comes to {repeated_size} bytes, "
                f"and the limit is {self.max_body_bytes}."
            )
            raise RequestError("input_too_long", cause, "shorten it", "send fewer texts", param=prefix_param)
