"""The log's two formats. Both go to standard error."""

import logging
from datetime import UTC, datetime
from typing import Literal

import orjson

LogFormat = Literal["text", "json"]


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **(record.args if isinstance(record.args, dict) else {}),
            **({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}),
        }
        return orjson.dumps(entry, default=str).decode()


def configure_logging(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("t5serve").setLevel(logging.INFO)
