"""A model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from pydantic import TypeAdapter, ValidationError

from t5serve.errors import SetupError

T = TypeVar("T")


class Repository:
    """A folder, or one commit on the Hub whose files are downloaded as they are needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.commit: str | None = None
        if Path(name).is_dir():
            return
        try:
            info = HfApi().model_info(name, revision=revision)
        except RevisionNotFoundError:
            raise SetupError(f"{name} has no revision {revision!r} on the Hugging Face Hub.") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise SetupError(
                f"{name!r} is neither a folder nor a model on the Hugging Face Hub. "
                "Check the spelling; for a private model, set HF_TOKEN."
            ) from None
        except Exception as error:
            raise SetupError(
                f"{name!r} is not a folder, and the Hugging Face Hub did not give it: {first_line(error)}"
            ) from None
        self.commit = info.sha
        self._files = [Path(file.rfilename) for file in info.siblings or []]

    def has(self, path: Path) -> bool:
        """Whether there is such a file or subfolder."""
        if self.commit is None:
            return (self.name / path).exists()
        return any(file.is_relative_to(path) for file in self._files)

    def fetch(self, path: Path) -> Path:
        """The local file. Files that are fetched from one subfolder lie in one folder."""
        if not self.has(path):
            raise SetupError(f"{self.name} has no {path}.")
        if self.commit is None:
            return self.name / path
        try:
            return Path(hf_hub_download(self.name, path.as_posix(), revision=self.commit))
        except Exception as error:
            raise SetupError(f"Could not download {path} of {self.name}: {first_line(error)}") from None

    def read(self, path: Path, kind: type[T], *, optional: bool = False) -> T:
        """A JSON file. One that is optional and absent reads as `{}`."""
        content: Any = {}
        try:
            if self.has(path) or not optional:
                content = json.loads(self.fetch(path).read_bytes())
            return TypeAdapter(kind).validate_python(content)
        except ValidationError as error:
            raise invalid(path, error) from None
        except ValueError as error:
            raise SetupError(f"{path} of {self.name} is not JSON: {error}.") from None


def invalid(path: Path, error: ValidationError) -> SetupError:
    first = error.errors()[0]
    where = "".join(f"{part}: " for part in first["loc"])
    return SetupError(f"{path} is not valid, or asks for what t5serve cannot do: {where}{first['msg']}.")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
