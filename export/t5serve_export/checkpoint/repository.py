"""A model's files, in a folder or on the Hugging Face Hub."""

import io
import json
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, ModelInfo, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm
from pydantic import TypeAdapter, ValidationError

from t5serve.bundle.options import ExportUnavailable
from t5serve.errors import SetupError
from t5serve_export import progress

Content = TypeVar("Content")

RETRY_SECONDS = 3
# A second try would end the same way.
PERMANENT_ERRORS = (
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
    errors.HFValidationError,
    errors.OfflineModeIsEnabled,
)


class Repository:
    """A folder, or one commit on the Hub whose files are downloaded as they are needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.commit: str | None = None
        self.offline = False  # if so, the files are those in Hugging Face's cache
        self._folder: Path | None = None
        self._hub_files: list[Path] = []
        if Path(name).is_dir():
            self._folder = Path(name)
        else:
            self._open_on_hub(revision)

    @property
    def is_remote(self) -> bool:
        return self._folder is None

    def has(self, path: Path) -> bool:
        """Whether there is such a file or subfolder."""
        if self._folder is not None:
            return (self._folder / path).exists()
        return any(file.is_relative_to(path) for file in self._hub_files)

    def file_names(self, subfolder: Path) -> list[str]:
        if self._folder is not None:
            return sorted(path.name for path in (self._folder / subfolder).glob("*") if path.is_file())
        return sorted(file.name for file in self._hub_files if file.parent == subfolder)

    def fetch(self, path: Path) -> Path:
        """Download a file if need be, and return its local path. Files of one subfolder end up in one folder."""
        if not self.has(path):
            raise self.not_found(f"{path}.")
        if self._folder is not None:
            return self._folder / path
        try:
            file = hf_hub_download(self.name, path.as_posix(), revision=self.commit, tqdm_class=_DownloadProgress)
        except errors.GatedRepoError:
            raise self._gated_error() from None
        except Exception as error:
            raise ExportUnavailable(f"Could not download {path} of {self.name}: {first_line(error)}") from None
        return Path(file)

    def read(self, path: Path, kind: type[Content], *, optional: bool = False) -> Content:
        """Parse and validate a JSON file. One that is optional and absent reads as `{}`."""
        content: Any = {}
        try:
            if self.has(path) or not optional:
                content = json.loads(self.fetch(path).read_bytes())
            return TypeAdapter(kind).validate_python(content)
        except ValidationError as error:
            raise validation_error(path, error) from None
        except ValueError as error:
            raise SetupError(f"{path} of {self.name} is not JSON: {error}.") from None

    def tensor_names(self, path: Path) -> list[str] | None:
        """The names in a safetensors file on the Hub, read from its header alone. None if that is not possible."""
        if not self.is_remote:
            return None
        try:
            header = HfApi().parse_safetensors_file_metadata(self.name, path.as_posix(), revision=self.commit)
        except Exception:
            return None  # the download will say what is wrong
        return list(header.tensors)

    def not_found(self, what: str) -> SetupError:
        """The error for a missing file, which offline may only be missing from the cache."""
        if self.offline:
            return ExportUnavailable(f"The Hub is out of reach, and the cached copy of {self.name} has no {what}")
        return SetupError(f"{self.name} has no {what}")

    def _open_on_hub(self, revision: str | None) -> None:
        try:
            info = self._model_info(revision)
        except errors.RevisionNotFoundError:
            raise SetupError(f"{self.name} has no revision {revision!r} on the Hugging Face Hub.") from None
        except errors.GatedRepoError:
            raise self._gated_error() from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ExportUnavailable(
                f"{self.name!r} is not a file, a folder or a model on the Hugging Face Hub. "
                "Check the spelling; for a private model, set HF_TOKEN."
            ) from None
        except Exception as error:
            self._open_cached(revision, first_line(error))
        else:
            self.commit = info.sha
            self._hub_files = [Path(file.rfilename) for file in info.siblings or []]
            self._record_commit(revision or "main", str(info.sha))

    def _model_info(self, revision: str | None) -> ModelInfo:
        """Ask the Hub, twice if need be. huggingface_hub has timeouts and retries for downloads, but not for this."""
        ask = partial(HfApi().model_info, self.name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        try:
            return ask()
        except PERMANENT_ERRORS:
            raise
        except Exception as error:
            progress.note(f"The Hub did not answer for {self.name}, and is asked once more: {first_line(error)}")
        time.sleep(RETRY_SECONDS)
        return ask()

    def _record_commit(self, revision: str, commit: str) -> None:
        """Write the revision's commit into Hugging Face's cache, where an offline export looks it up.

        huggingface_hub's `resolve_revision` does that too, but with a request that has no timeout.
        """
        ref = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model"), "refs", revision)
        with suppress(OSError):  # the cache may be read-only
            if revision != commit and not (ref.exists() and ref.read_text() == commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)

    def _open_cached(self, revision: str | None, hub_failure: str) -> None:
        try:
            snapshot = snapshot_download(self.name, revision=revision, local_files_only=True, allow_patterns=[])
        except errors.LocalEntryNotFoundError:
            raise ExportUnavailable(
                f"{self.name!r} is not a file or a folder, is not in Hugging Face's cache, "
                f"and the Hub did not give it: {hub_failure}"
            ) from None
        self._folder = Path(snapshot)
        self.commit = self._folder.name
        self.offline = True
        progress.note(f"The Hub is out of reach, so only the cached files of {self.name} are read.")

    def _gated_error(self) -> SetupError:
        return ExportUnavailable(
            f"{self.name} is gated. Accept its terms on its page on the Hugging Face Hub, "
            "and set HF_TOKEN to a token of that account."
        )


class _DownloadProgress(tqdm):
    """A progress bar that reports in a log too. huggingface_hub's own is drawn only on a terminal."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"disable": False, "file": io.StringIO()})  # type: ignore[no-untyped-call]

    def display(self, *_: Any, **__: Any) -> None:
        if self.total:
            file_name = self.desc.rpartition("/")[2]
            progress.report(f"downloading {file_name}", self.n, self.total)


def validation_error(path: Path, error: ValidationError) -> SetupError:
    first = error.errors()[0]
    where = "".join(f"{part}: " for part in first["loc"])
    return SetupError(f"{path} is not valid, or asks for what t5serve cannot do: {where}{first['msg']}.")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
