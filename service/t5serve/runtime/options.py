"""Where and how a model is run."""

import re
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator


class DeviceOptions(BaseModel):
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    threads: PositiveInt | None = Field(
        None, description="Threads for inference.  [default: the CPUs that the process may use]"
    )
    max_batch_tokens: PositiveInt | None = Field(
        None, description="Tokens in one batch.  [default: to suit the model and the device]"
    )
    kernels: Literal["auto", "stock"] = Field(
        "auto", description="auto, or stock for onnxruntime's own operators in place of the native ones."
    )

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        device = device.strip().lower()
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
            raise ValueError("Input should be auto, cpu, cuda or cuda:N")
        return device
