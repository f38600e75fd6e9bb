"""Keep other sites' pages away from a server that has no key.

Any page can make its visitor's browser post to localhost. By DNS rebinding, which points the page's own name at this
machine, it can read the replies too. The first shows in `Origin` or `Referer`, and the second in `Host`. Other
programs are not held to either, so they may know the server by any name.
"""

import ipaddress
import socket
from collections.abc import Collection, Mapping

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from t5serve.errors import RequestError
from t5serve.http.errors import error_response
from t5serve.http.middleware.auth import is_open
from t5serve_client.errors import Remedy

# A request with none of these is not from a browser, and is passed on at once.
BROWSER_HEADERS = {b"origin", b"sec-fetch-site", b"accept-language"}


class RefuseOtherSites:
    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._allowed_hosts = allowed_hosts
        self._own_name = socket.gethostname().lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not BROWSER_HEADERS.isdisjoint(dict(scope["headers"])):
            request = Request(scope)
            if cause := self._reason_to_refuse(request):
                remedy = Remedy("if this page is yours, add its host's name to {}", setting="allowed_hosts")
                return await error_response(request, RequestError("foreign_site", cause, remedy))(scope, receive, send)
        await self._app(scope, receive, send)

    def _reason_to_refuse(self, request: Request) -> str | None:
        headers = request.headers
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        if is_open(request.method, path) or not _is_browser(request.method, headers):
            return None
        if not self._is_own_name(_name_in(headers.get("host", ""))):
            return "This server has no API key, so a browser may not reach it under this name."
        is_allowed_page = _name_in(_page_of(headers)) in self._allowed_hosts
        if _is_from_another_origin(request.method, headers) and not is_allowed_page:
            return "This server has no API key, so other sites' pages may not use it."
        return None

    def _is_own_name(self, name: str) -> bool:
        """Whether the name is safe from DNS rebinding, as an IP address is, or a name with no dot."""
        if "." not in name or name.endswith(".localhost") or name in (self._own_name, *self._allowed_hosts):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _is_browser(method: str, headers: Mapping[str, str]) -> bool:
    if "origin" in headers or "sec-fetch-site" in headers:
        return True
    # Over plain HTTP, a page's GET to its own name has neither. It does have Accept-Language, which a page cannot
    # remove. Node's fetch sends that too, but beside Sec-Fetch-Mode, which a page cannot add.
    return method in ("GET", "HEAD") and "accept-language" in headers and "sec-fetch-mode" not in headers


def _is_from_another_origin(method: str, headers: Mapping[str, str]) -> bool:
    if method == "GET" and headers.get("sec-fetch-dest") == "document":
        return False  # the user has followed a link
    if site := headers.get("sec-fetch-site"):  # the browser's own word, which holds behind any proxy
        return site not in ("same-origin", "none")
    if "origin" not in headers:
        # Over plain HTTP, a GET has neither header. Only following a link or typing an address sends this one.
        is_navigation = "upgrade-insecure-requests" in headers
        if is_navigation or not headers.get("user-agent", "").startswith("Mozilla/"):
            return False
    return _page_of(headers) != headers.get("host")


def _page_of(headers: Mapping[str, str]) -> str:
    """The host and port of the page that made the request. A page can hide them, but cannot give another's."""
    url = headers.get("origin") or headers.get("referer", "")
    return url.partition("://")[2].partition("/")[0]


def _name_in(host: str) -> str:
    """A host without its port. An IPv6 address keeps its brackets."""
    name, _, port = host.lower().rpartition(":")
    return name if name and port.isdigit() else host.lower()
