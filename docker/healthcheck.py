"""Exit with 0 if the server in this container is healthy."""

import os
import sys
from http.client import HTTPConnection  # unlike urllib, it ignores the proxy that Docker may set for a container

connection = HTTPConnection("127.0.0.1", int(os.environ.get("T5SERVE_PORT") or 8000))
try:
    connection.request("GET", "/health")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"/health did not answer: {error}")
if status != 200:
    sys.exit(f"/health answered {status}")
