"""The options of the commands and of `Model`. For a command each is a flag and a T5SERVE_ variable; the flag wins."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, TypeVar

from platformdirs import user_cache_path
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from t5serve.bundle.options import ExportOptions
from t5serve.engine.limits import Limits, TextLimits
from t5serve.engine.mono_t5 import MonoT5
from t5serve.errors import SetupError
from t5serve.logs import LogFormat
from t5serve.runtime.options import DeviceOptions

Part = TypeVar("Part", bound=BaseModel)

FROM_VARIABLES = SettingsConfigDict(env_prefix="T5SERVE_", env_ignore_empty=True)
# Kubernetes sets these in every pod beside a Service named t5serve, or t5serve-xxl.
SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT)\w*=.*|PORT_\d+_(TCP|UDP|SCTP)\w*=.*|PORT=(tcp|udp|sctp)://.*)")
# A name, alone or as it is copied from a browser's address bar.
HOST_NAME = re.compile(r"(?:https?://)?([\w.-]+)(?::\d+)?(?:/\S*)?", re.ASCII)


class Cache(BaseModel):
    cache_dir: Path = Field(user_cache_path("t5serve"), description="Where exported bundles are kept.")

    @field_validator("cache_dir")
    @classmethod
    def _expand_home(cls, folder: Path) -> Path:
        return folder.expanduser()


class Hosting(BaseModel):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    api_key: SecretStr | None = Field(None, description="A bearer key for all routes but /health and the pages.")
    allowed_hosts: Annotated[list[str], NoDecode] = Field(
        [], description="More names under which a browser may reach a server that has no key, as behind a proxy."
    )
    log_format: LogFormat = Field("text", description="text or json.")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_kubernetes(cls, port: object) -> object:
        """Ignore T5SERVE_PORT=tcp://..., which Kubernetes sets in every pod beside a Service named t5serve."""
        if str(port).startswith("tcp://"):
            return cls.model_fields["port"].default
        return port

    @field_validator("api_key")
    @classmethod
    def _strip_key(cls, key: SecretStr | None) -> SecretStr | None:
        """Strip the key: one that was read from a file often ends in a newline, which no header can carry."""
        if key is None:
            return None
        stripped = key.get_secret_value().strip()
        if not stripped:
            raise ValueError("A key cannot be blank")
        return SecretStr(stripped)

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _read_host_names(cls, given: str | list[str]) -> list[str]:
        entries = given.split(",") if isinstance(given, str) else given
        names = []
        for entry in filter(None, map(str.strip, entries)):
            found = HOST_NAME.fullmatch(entry.lower())
            if not found:
                raise ValueError("Give whole names, such as t5.example.com, separated by commas")
            names.append(found[1])
        return names


class BundleSettings(Cache, ExportOptions):
    """The settings that choose a bundle."""

    model_config = ConfigDict(extra="forbid")

    def part(self, kind: type[Part]) -> Part:
        """The settings that belong to one of the base classes. What the user left unset stays unset."""
        given = self.model_fields_set & kind.model_fields.keys()
        return kind(**{name: getattr(self, name) for name in given})


class ModelSettings(MonoT5, TextLimits, DeviceOptions, BundleSettings):
    """The settings of `Model`: all that are not about HTTP. It reads no variables."""


class ExportSettings(BaseSettings, BundleSettings):
    model_config = FROM_VARIABLES


class Settings(BaseSettings, Limits, Hosting, ModelSettings):
    model_config = FROM_VARIABLES


def refuse_unknown_variables() -> None:
    """Refuse a misspelt variable, such as T5SERVE_APIKEY. The message holds no value, since that may be a key."""
    known = [f"T5SERVE_{name.upper()}" for name in Settings.model_fields]
    for name, value in os.environ.items():
        is_ours = name.upper().startswith("T5SERVE_") and not SERVICE_LINK.fullmatch(f"{name}={value}")
        if is_ours and value and name.upper() not in known:
            [nearest] = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
            raise SetupError(f"The variable {name} is no setting. The nearest is {nearest}. Rename it, or unset it.")
