"""What one request may ask of the server."""

from pydantic import BaseModel, ByteSize, Field, PositiveInt

from t5serve.errors import RequestError, brief

MIB = 2**20
JSON_BYTES_PER_VALUE = 16


class Limits(BaseModel):
    max_length: PositiveInt = Field(2048, description="Tokens in one text.")
    truncate: bool = Field(False, description="Cut longer texts, unless a request says otherwise.")
    max_inputs: PositiveInt = Field(2048, description="Texts in one request.")
    max_text_bytes: ByteSize = Field(ByteSize(MIB), gt=0, description="One text, in UTF-8.")
    max_body_bytes: ByteSize = Field(ByteSize(16 * MIB), gt=0, description="One request's body.")
    max_response_bytes: ByteSize = Field(ByteSize(256 * MIB), gt=0, description="The tensors of one reply.")
    max_queue_tokens: PositiveInt = Field(32768, description="Tokens that may wait before requests get 429.")
    max_inflight_bytes: ByteSize = Field(
        ByteSize(512 * MIB), gt=0, description="All bodies and replies in flight, before requests get 429."
    )

    def check_count(self, num_inputs: int, param: str) -> None:
        if num_inputs > self.max_inputs:
            raise RequestError(
                "too_many_inputs",
                f"{param} has {num_inputs} inputs, and the limit is {self.max_inputs}. "
                "Send them in several requests, or raise the server's --max-inputs.",
                param,
            )

    def check_texts(self, texts: list[str], param: str = "text", prompt: str = "") -> None:
        """Comes before tokenizing, which reads a text whole even if it is then cut."""
        self.check_count(len(texts), param)
        prompt_size = len(prompt.encode())
        for index, text in enumerate(texts):
            if (size := prompt_size + len(text.encode())) > self.max_text_bytes:
                raise RequestError(
                    "input_too_long",
                    f"Input {index} has {size} bytes, and the limit is {self.max_text_bytes}, even with "
                    "truncate. Split the text, or raise the server's --max-text-bytes.",
                    param,
                )
        if (size := prompt_size * len(texts)) > self.max_body_bytes:
            raise RequestError(
                "input_too_long",
                f"Put before every text, the prompt comes to {size} bytes, and the limit is {self.max_body_bytes}. "
                "Shorten it, or send fewer texts.",
                "prompt",
            )

    def check_reply(self, num_values: int, bytes_per_value: int, remedy: str) -> int:
        """Returns the reply's size."""
        if (size := num_values * bytes_per_value) > self.max_response_bytes:
            if bytes_per_value == JSON_BYTES_PER_VALUE:
                remedy += ", ask for the binary form (Accept: application/x-safetensors)"
            raise RequestError(
                "response_too_large",
                f"The reply would take {brief(size)} bytes ({brief(num_values)} values), and the limit is "
                f"{self.max_response_bytes}. {remedy}, or raise the server's --max-response-bytes.",
            )
        return size
