"""Keep ComfyUI's page alive while the node waits: show progress, and obey the Cancel button."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import comfy.utils
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy_execution.utils import get_executing_context  # type: ignore[import-not-found]
from server import PromptServer  # type: ignore[import-not-found]

Result = TypeVar("Result")

POLL_SECONDS = 0.1


def run_cancellable(function: Callable[[], Result]) -> Result:
    """Wait for a blocking call in another thread. Cancel raises ComfyUI's own exception, and abandons the call."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # Python would wait for a pool's thread at exit
    while not wait([future], POLL_SECONDS).done:
        throw_exception_if_processing_interrupted()
    return future.result()


def show_progress(line: str) -> None:
    """Show a line of t5serve's log in the console and on the running node. A percentage moves the node's bar."""
    logging.info("t5serve: %s", line)
    if context := get_executing_context():
        PromptServer.instance.send_progress_text(line, context.node_id)
    if percentage := re.search(r", (\d+)%$", line):
        comfy.utils.ProgressBar(100).update_absolute(int(percentage[1]))
