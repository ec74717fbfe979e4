"""A network namespace from which nothing can leave, for tests whose WebRTC peers bind every interface.

A namespace belongs to a thread, and passes to the threads and processes that it starts.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support import missing

CLONE_NEWNET = 0x40000000
ADDRESS = "192.0.2.1"
"""The namespace's one address besides loopback; libwebrtc and Chromium gather no candidates from `lo` alone."""
LINKS = f"""
link set dev lo up
link add name veth0 type veth peer name veth1
address add {ADDRESS}/24 dev veth0
link set dev veth0 up
link set dev veth1 up
route add default dev veth0
"""
PROXIES = [case(f"{kind}_proxy") for kind in ("http", "https", "all") for case in (str.lower, str.upper)]


class Network:
    def __init__(self):
        remedy = "End-to-end tests run on Linux as root, with iproute2: sudo .ci/run"
        if sys.platform != "linux" or not shutil.which("ip"):
            missing("A network namespace", remedy)
        # The hub's client reads HF_HUB_OFFLINE once, and this process must stay able to download.
        import huggingface_hub.constants  # noqa: F401

        self._libc = ctypes.CDLL(None, use_errno=True)
        self._host = _current_namespace()
        self._host_variables = {name: os.environ.get(name) for name in (*PROXIES, "HF_HUB_OFFLINE")}
        if self._libc.unshare(CLONE_NEWNET):
            missing("The right to make a network namespace", remedy)
        try:
            self._isolated = _current_namespace()
            subprocess.run(["ip", "-batch", "-"], input=LINKS.lstrip(), text=True, check=True)
        finally:
            self._join(self._host)

    def inside(self):
        return self._visit(self._isolated, {**dict.fromkeys(PROXIES), "HF_HUB_OFFLINE": "1"})

    def outside(self):
        """For downloading models, which a test does before it starts what needs them."""
        return self._visit(self._host, self._host_variables)

    @contextmanager
    def _visit(self, namespace, variables):
        before = _current_namespace()
        self._join(namespace)
        try:
            with pytest.MonkeyPatch.context() as patch:
                for name, value in variables.items():
                    patch.delenv(name, raising=False) if value is None else patch.setenv(name, value)
                yield
        finally:
            self._join(before)
            os.close(before)

    def _join(self, namespace):
        if self._libc.setns(namespace, CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns failed")


def _current_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)
