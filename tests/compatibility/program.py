"""A user's program, written against the first release: it uses that release's flags, routes, metrics and Python names.

It writes down what it sees. `python tests/compatibility/program.py`, run with 57d3b44 installed, printed
`format-1.json`, and the same commit exported `bundles/`. Never edit those, or take anything out of this program:
a later release adds its own beside them.
"""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import safetensors

import t5serve

BUNDLES = Path(__file__).with_name("bundles")
T5SERVE = [sys.executable, "-m", "t5serve"]
KEY = "sesame"
TEXT = "the cat sat"
TEXTS = ["Hello world", "", "a museum 世界"]
LONG_TEXT = "the river and the railway " * 12
INTERNALS = {"output_attentions": True, "output_position_bias": True, "layers": [-1], "heads": [1, 0]}

REQUESTS = {
    "t5": [
        ("/encode", {"text": TEXTS}),
        ("/encode", {"text": TEXT, "output_qkv": True, "output_hidden_states": [0, -1], **INTERNALS}),
        ("/encode", {"input_ids": [[5, 6, 1], [7]], "pooling": "max", "normalize": True}),
        ("/encode", {"text": TEXT, "pooling": "first", "head_mask": [[1, 0, 0.5], [0, 1, 1]], **INTERNALS}),
        ("/encode", {"text": LONG_TEXT, "pooling": "last", "max_length": 9, "truncate": True}),
        ("/encode", {"input_ids": [5 + index % 50 for index in range(600)], "pooling": "mean"}),
        ("/encode", {"text": TEXT, "spans": [[0, 3], [4, 11]], "prompt": "a "}),
        ("/encode", {"text": "the", "pad_to": 5, "padding": "masked", **INTERNALS}),
        ("/encode", {"text": "the", "pad_to": 5, "padding": "attended"}),
        ("/encode", {"text": "the", "pad_to": 5, "padding": "zeroed"}),
        ("/decode", {"text": [TEXT, "a"], "max_new_tokens": 5, **INTERNALS}),
        ("/decode", {"text": LONG_TEXT, "target": "the river", "max_length": 8, "truncate": True, **INTERNALS}),
        ("/tokenize", {"text": TEXTS}),
        ("/v1/embeddings", {"input": TEXTS, "model": "any", "user": "any", "dimensions": 4}),
        ("/bias?query_length=3&key_length=4&heads=2,0", None),
        ("/bias?stack=decoder&layers=0", None),
        ("/encode", {"text": "a", "pooling": "average"}),
        ("/encode", {"txet": "a"}),
        ("/encode", {"text": ["a"] * 9}),
        ("/encode", {"text": ["a", LONG_TEXT], "max_length": 9}),
        ("/encode", {"input_ids": [5] * 600, "output_attentions": True}),
        ("/encode", {"text": "a" * 70_000}),
        ("/encode", None),
        ("/nowhere", None),
    ],
    "sentence": [
        ("/encode", {"text": TEXTS, "pooling": "model", "prompt_name": "query"}),
        ("/encode", {"text": TEXT, **INTERNALS}),
        ("/v1/embeddings", {"input": LONG_TEXT, "encoding_format": "float", "prompt": "a "}),
        ("/v1/embeddings", {"input": LONG_TEXT, "truncate": False}),
        ("/decode", {"text": "a"}),
    ],
    "marian": [
        ("/encode", {"text": TEXTS, "output_attentions": True, "layers": [0]}),
        ("/decode", {"text": TEXT, "max_new_tokens": 6, "output_attentions": True, "layers": [1]}),
        ("/decode", {"text": TEXT, "target": "the river"}),
        ("/bias", None),
    ],
}
FLAGS = {
    "t5": [
        *["--decoder", "--precision", "fp32", "--device", "cpu", "--threads", "1", "--host", "127.0.0.1"],
        *["--log-format", "json", "--no-truncate", "--max-length", "700", "--max-inputs", "8"],
        *["--max-text-bytes", "4KiB", "--max-body-bytes", "64KiB", "--max-response-bytes", "1MB"],
        *["--max-queue-tokens", "5000", "--max-inflight-bytes", "64MiB"],
    ],
    "sentence": ["--no-decoder", "--precision", "int8", "--truncate"],
    "marian": [],
}


@contextmanager
def serving(*arguments, **variables):
    command = [*T5SERVE, "serve", "--port", "0", "--api-key", KEY, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            with httpx.Client(base_url=address[0], headers={"Authorization": f"Bearer {KEY}"}) as http:
                yield http, process
        finally:
            process.terminate()


def plain(value):
    """Results of the Python client, as JSON has them."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "values": value.tolist()}
    return value


def describe(response):
    reply = response.json()
    if "error" in reply:  # its wording is for people
        reply["error"]["message"] = type(reply["error"]["message"]).__name__
    return {"status": response.status_code, "content-type": response.headers["content-type"], "reply": reply}


def use_routes(name):
    seen = {}
    with serving(BUNDLES / name, *FLAGS[name]) as (http, _):
        for index, (route, body) in enumerate(REQUESTS[name]):
            response = http.get(route) if body is None else http.post(route, json=body)
            seen[f"{index} {route}"] = describe(response)
        seen["/info"] = http.get("/info").json()
        assert seen["/info"].pop("version")
    return seen


def use_binary_form(http):
    seen = {}
    for dtype in ("float32", "float16", "bfloat16"):
        body = {"text": ["a", "the"], "dtype": dtype}
        content = http.post("/encode", json=body, headers={"Accept": "application/x-safetensors"}).content
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        tensors = {name: [tensor["dtype"], tensor["shape"]] for name, tensor in safetensors.deserialize(content)}
        seen[dtype] = {"response": json.loads(header["__metadata__"]["response"]), "tensors": tensors}
    return seen


def use_client(url):
    seen = {}
    with t5serve.Client(url, api_key=KEY, timeout=60, retry_seconds=1) as client:
        seen["encode"] = client.encode(TEXTS[:2], progress=False, **INTERNALS)
        seen["ids"] = client.encode(input_ids=[5, 1], pooling="mean")
        seen["decode"] = client.decode(TEXT, target="a river", output_attentions=True, layers=[0], heads=[0])
        seen["bias"] = client.bias(2, 3, stack="decoder", layers=[0], heads=[1])
        seen["model"] = client.info()["model"]
        assert isinstance(seen["encode"][0], t5serve.EncodeResult)
        assert isinstance(seen["decode"][0], t5serve.DecodeResult)
        assert isinstance(seen["bias"], t5serve.BiasResult)
        try:
            client.encode(LONG_TEXT, max_length=3)
        except t5serve.ServerError as error:
            seen["error"] = [error.status, error.code, error.param]
    made = t5serve.ServerError("message", 429, "overloaded", "text")
    seen["made error"] = [str(made), made.status, made.code, made.param]
    return {name: plain(value) for name, value in seen.items()}


def use_operations():
    """The model comes from variables, and from the cache, under the name that the release gave it there."""
    seen = {}
    with tempfile.TemporaryDirectory() as cache:
        shutil.copytree(BUNDLES / "t5", Path(cache, "example--tiny-t5-615e2452e869af60"))
        options = {"MODEL": "example/tiny-t5", "DECODER": "true", "REVISION": "v1", "CACHE_DIR": cache}
        variables = {f"T5SERVE_{name}": value for name, value in options.items()}
        with serving(**variables, T5SERVE_LOG_FORMAT="json", HF_HUB_OFFLINE="1") as (http, process):
            headers = {"Content-Type": "text/plain", "X-Request-Id": "first"}
            response = http.post("/encode", content="the cat", headers=headers)
            seen["plain text"] = describe(response)
            seen["request id"] = response.headers["x-request-id"]
            seen["timing"] = dict.fromkeys(re.findall(r"(\w+);dur=", response.headers["server-timing"]), True)
            seen["log"] = {name: type(value).__name__ for name, value in json.loads(process.stderr.readline()).items()}
            samples = re.findall(r"^(t5serve_\w+(?:_total|_count|_tokens)\S*) (\S+)", http.get("/metrics").text, re.M)
            seen["metrics"] = dict(samples)
            seen["health"] = describe(http.get("/health"))
            seen["no key"] = describe(http.get("/info", headers={"Authorization": "Bearer wrong"}))
            seen["not JSON"] = describe(http.post("/encode", content="{"))
            seen["models"] = [model["id"] for model in http.get("/v1/models").json()["data"]]
            seen["pages"] = [http.get(path).status_code for path in ("/", "/docs", "/openapi.json")]
            base64 = http.post("/v1/embeddings", json={"input": "a", "encoding_format": "base64"})
            seen["base64"] = len(base64.json()["data"][0]["embedding"])
            seen["binary"] = use_binary_form(http)
            seen["client"] = use_client(str(http.base_url))
            process.terminate()
            seen["exit status"] = process.wait()
    return seen


def use_commands():
    seen = {}
    for command in ("serve", "export"):
        text = subprocess.check_output([*T5SERVE, command, "--help"], text=True)
        seen[command] = dict.fromkeys(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text), True)
    seen["--version"] = subprocess.run([*T5SERVE, "--version"], capture_output=True).returncode
    seen["ray"] = subprocess.run([sys.executable, "-c", "from t5serve.ray_serve import build"]).returncode
    return seen


PARTS = {
    "t5": lambda: use_routes("t5"),
    "sentence": lambda: use_routes("sentence"),
    "marian": lambda: use_routes("marian"),
    "operations": use_operations,
    "commands": use_commands,
}

if __name__ == "__main__":
    print(json.dumps({name: part() for name, part in PARTS.items()}, separators=(",", ":")))
