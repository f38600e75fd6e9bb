"""Ray probes the network for a cloud, so it only ever starts in a namespace that has nothing but loopback."""

import fcntl
import shutil
import socket
import struct
import subprocess

import pytest

# With its own process ids too, so that none of Ray's processes outlives the test.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def need_namespace():
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("Ray needs a network namespace of its own, and unshare cannot make one here")


def raise_loopback():
    """Call first, inside the namespace."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a namespace of its own"
    siocsifflags, iff_up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, siocsifflags, struct.pack("16sH22x", b"lo", iff_up))
