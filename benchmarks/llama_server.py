"""Starts `llama-server` on loopback, for the tests and for the benchmark."""

import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import requests

# llama.cpp keeps its KV cache in float16 unless told otherwise.
FLOAT32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


@contextmanager
def running(command: list[str]) -> Iterator[str]:
    """Yields its URL. The port in `command` is replaced by a free one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port), "--no-warmup", "--fit", "off"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_ready(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"llama-server ended: {log.read()[-2000:]!r}")
                time.sleep(0.05)
            yield url
        finally:
            server.kill()


def _is_ready(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=60).ok
    return False


def printed_command(instructions: str) -> list[str]:
    """The one for `llama-server`, in what `tcr export` printed."""
    lines = map(str.strip, instructions.splitlines())
    return shlex.split(next(line for line in lines if line.startswith("llama-server ")))
