"""The commands' options. Each is a flag and a T5SERVE_ variable, and the flag wins."""

import re
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path
from pydantic import BaseModel, Field, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from t5serve.bundle.source import Source
from t5serve.engine.limits import Limits
from t5serve.logs import LogFormat

Part = TypeVar("Part", bound=BaseModel)


class Cache(BaseModel):
    cache_dir: Path = Field(user_cache_path("t5serve"), description="Where exported bundles are kept.")

    @field_validator("cache_dir")
    @classmethod
    def _expand_home(cls, folder: Path) -> Path:
        return folder.expanduser()


class Hosting(BaseModel):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    threads: PositiveInt | None = Field(
        None, description="Threads for inference.  [default: the CPUs that the process may use]"
    )
    api_key: SecretStr | None = Field(None, description="A bearer key for all routes but /health and the pages.")
    log_format: LogFormat = Field("text", description="text or json.")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_kubernetes(cls, port: object) -> object:
        """Kubernetes sets T5SERVE_PORT=tcp://... in every pod beside a Service named t5serve."""
        return cls.model_fields["port"].default if str(port).startswith("tcp://") else port

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device := device.strip().lower()):
            raise ValueError("Input should be auto, cpu, cuda or cuda:N")
        return device

    @field_validator("api_key")
    @classmethod
    def _strip_key(cls, key: SecretStr | None) -> SecretStr | None:
        """A key that was read from a file often ends in a newline, which no header can carry."""
        if key is not None and not (key := SecretStr(key.get_secret_value().strip())):
            raise ValueError("A key cannot be blank")
        return key


class ExportSettings(BaseSettings, Cache, Source):
    model_config = SettingsConfigDict(env_prefix="T5SERVE_", env_ignore_empty=True)

    def part(self, kind: type[Part]) -> Part:
        """The settings that belong to one of the base classes. What the user left unset stays unset."""
        return kind(**{name: getattr(self, name) for name in self.model_fields_set & kind.model_fields.keys()})


class Settings(ExportSettings, Limits, Hosting):
    pass
