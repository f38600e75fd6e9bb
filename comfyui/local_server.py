"""The server that the node starts for a `t5_name`: one child process, which ends with ComfyUI."""

import logging
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from typing import Any

from t5serve_client import Client, EncodeResult, Error, ServerError

from .ui import run_cancellable, show_progress

COMMAND_VARIABLE = "COMFYUI_T5SERVE_COMMAND"
# Any other T5SERVE_ variable is meant for a server that the user starts, and could change the model or open it up.
INHERITED_SETTINGS = ("T5SERVE_CACHE_DIR", "T5SERVE_THREADS", "T5SERVE_MAX_LENGTH")
# Runs a command, and sends it SIGTERM when standard input closes. The system closes that pipe however ComfyUI ends.
UNTIL_STDIN_CLOSES = ["sh", "-c", 'exec 3<&0; (read _ <&3; kill $$) >/dev/null 2>&1 & exec "$@" 3<&-', "sh"]
STOP_SECONDS = 10

_running: "ServerProcess | None" = None


class LocalServer:
    """Encodes with a T5's file. ComfyUI caches these, so each starts the child again if another file has taken it."""

    def __init__(self, path: Path, tokenizer: Path, precision: str) -> None:
        self._path = path
        self._arguments = [str(path), "--tokenizer", str(tokenizer), "--precision", precision]
        self.serve_command = shlex.join(["t5serve", "serve", *self._arguments])

    def info(self) -> dict[str, Any]:
        return run_cancellable(self._client().info)

    def encode(self, **options: Any) -> list[EncodeResult]:
        client = self._client()
        try:
            return run_cancellable(lambda: client.encode(**options))
        except ServerError as error:
            if error.status is not None:
                raise
            stop()
            raise Error("t5serve has stopped, perhaps for lack of memory. Queue the prompt again.") from error

    def _client(self) -> Client:
        global _running
        model = (self._arguments, file_version(self._path))
        if _running is None or _running.model != model or not _running.is_alive():
            stop()
            _running = ServerProcess(self._arguments, model)
        return _running.client


class ServerProcess:
    """`t5serve serve` on a free port of loopback, with a key of its own. The constructor waits until it is ready."""

    def __init__(self, arguments: list[str], model: object) -> None:
        self.model = model
        api_key = secrets.token_urlsafe()
        options = ["--device", "cpu", "--host", "127.0.0.1", "--port", "0"]
        self._process = subprocess.Popen(
            [*UNTIL_STDIN_CLOSES, *_find_command(), "serve", *arguments, *options],
            env=_inherited_variables() | {"T5SERVE_API_KEY": api_key},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # so that `stop` can kill the exporter too
        )
        try:
            url = self._wait_for_url()
        except BaseException:  # Cancel raises one
            self.stop()
            raise
        finally:
            threading.Thread(target=self._drain_log, daemon=True).start()
        self.client = Client(url, api_key=api_key, retry_seconds=0, timeout=None)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _wait_for_url(self) -> str:
        """Show the log, which has the first export's progress, until it names the server's address."""
        assert self._process.stdout is not None
        last_line = "It printed nothing."
        while line := run_cancellable(self._process.stdout.readline):
            last_line = line.strip() or last_line
            show_progress(last_line)
            if found := re.search(r" Serving at (http://127\.0\.0\.1:\d+)$", last_line):
                return found[1]
        raise Error(f"t5serve did not start. {last_line.removeprefix('Error: ')}")

    def _drain_log(self) -> None:
        """Read the rest of the log, since a full pipe would block the server."""
        assert self._process.stdout is not None
        with self._process.stdout as log:
            for line in log:
                logging.debug("t5serve: %s", line.rstrip())


def stop() -> None:
    """Stop the child, if one is running."""
    global _running
    if _running is not None:
        _running.stop()
        _running = None


def file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _find_command() -> list[str]:
    if os.name == "nt":
        raise Error("t5serve does not run on Windows. Set t5_name to none, and url to a server in WSL 2 or Docker.")
    command = os.environ.get(COMMAND_VARIABLE, "").strip() or "t5serve"
    words = [command] if shutil.which(command) else shlex.split(command)  # a path may have spaces
    program = shutil.which(Path(words[0]).expanduser())
    if program is None:
        raise Error(
            f"The command {command} was not found. Install t5serve, "
            f"and start ComfyUI with the full path of its t5serve command in {COMMAND_VARIABLE}."
        )
    return [str(program), *words[1:]]


def _inherited_variables() -> dict[str, str]:
    variables = {}
    for name, value in os.environ.items():
        if name in INHERITED_SETTINGS or not name.upper().startswith("T5SERVE_"):
            variables[name] = value
    return variables
