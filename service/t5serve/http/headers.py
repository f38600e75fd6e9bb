"""Read Content-Type and Accept."""

from dataclasses import dataclass
from functools import lru_cache

from werkzeug.http import parse_accept_header, parse_options_header

JSON = "application/json"
PLAIN_TEXT = "text/plain"
SAFETENSORS = "application/x-safetensors"


@dataclass(frozen=True)
class MediaType:
    name: str
    charset: str


@lru_cache(maxsize=64)
def parse_media_type(content_type: str) -> MediaType:
    name, parameters = parse_options_header(content_type)
    return MediaType(name.lower(), parameters.get("charset") or "utf-8")


@lru_cache(maxsize=64)
def wants_binary(accept: str) -> bool:
    """Whether the Accept header names safetensors, and does not prefer JSON."""
    qualities = {}
    for media_type, quality in parse_accept_header(accept):
        qualities[parse_media_type(media_type).name] = quality
    binary = qualities.get(SAFETENSORS, 0)
    return binary > 0 and binary >= qualities.get(JSON, 0)
