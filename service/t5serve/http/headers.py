"""Read Content-Type and Accept, with the standard library's parser of such headers."""

from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from functools import lru_cache

JSON = "application/json"
PLAIN_TEXT = "text/plain"
SAFETENSORS = "application/x-safetensors"


@dataclass(frozen=True)
class MediaType:
    name: str
    charset: str
    quality: float


@lru_cache(maxsize=64)
def parse_media_type(header: str) -> MediaType:
    message = Message()
    message["content-type"] = header
    quality = 1.0
    with suppress(ValueError):
        quality = float(str(message.get_param("q", "1")))
    # Not get_content_type, which calls anything that it cannot read text/plain.
    name = header.partition(";")[0].strip().lower()
    return MediaType(name, str(message.get_param("charset") or "utf-8"), quality)


def wants_binary(accept: str) -> bool:
    """Whether the Accept header names safetensors, and does not prefer JSON."""
    qualities = {}
    for media_type in map(parse_media_type, accept.split(",")):
        qualities[media_type.name] = media_type.quality
    binary = qualities.get(SAFETENSORS, 0)
    return binary > 0 and binary >= qualities.get(JSON, 0)
