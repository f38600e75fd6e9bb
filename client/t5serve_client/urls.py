"""What the client must know about a server's URL: whether it is on this machine, and how to show it."""

import ipaddress
import re
import socket

import httpx


def is_loopback(url: httpx.URL) -> bool:
    """Whether the host is this machine. No name is looked up."""
    host = url.host.rstrip(".")
    if host == "localhost" or host.endswith(".localhost"):
        return True
    try:
        *_, socket_address = socket.getaddrinfo(url.raw_host, None, flags=socket.AI_NUMERICHOST)[0]
    except OSError:
        return False
    address = ipaddress.ip_address(socket_address[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified  # 0.0.0.0, as a server's log gives it


def redact(url: httpx.URL | str) -> str:
    """A URL for a message, without its user, password and query. It need not be a valid URL."""
    without_userinfo = re.sub(r"^(\w+://)?.*@", r"\1", str(url), flags=re.DOTALL)
    return without_userinfo.partition("?")[0]
