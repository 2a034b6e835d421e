"""Starts `llama-server` on loopback, for the tests and for the benchmarks."""

import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import torch
from lm_eval.api.instance import Instance

from lm_eval_tcr.serving import gguf_files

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


@dataclass
class Peer:
    """Decodes greedily, and sends all its requests at once."""

    url: str
    tokenizer: Any

    def generate_until(self, asked: list[Instance]) -> list[str]:
        with ThreadPoolExecutor(len(asked)) as threads:
            return list(threads.map(self._complete, asked))

    def _complete(self, request: Instance) -> str:
        prompt, settings = request.args
        body = {
            "prompt": self.tokenizer.encode(prompt),
            "n_predict": settings["max_gen_toks"],
            "stop": settings["until"],
            "samplers": ["top_k"],
            "top_k": 1,
        }
        reply = requests.post(f"{self.url}/completion", json=body, timeout=3600)
        reply.raise_for_status()
        return reply.json()["content"]


@contextmanager
def as_peer(program: str, model: Any, tokenizer: Any, asked: list[Instance]) -> Iterator[Peer]:
    """With the model's weights in float32, torch's number of threads, and a slot a request."""
    slot = max(len(tokenizer.encode(r.args[0])) + r.args[1]["max_gen_toks"] for r in asked) + 1
    with tempfile.TemporaryDirectory() as folder:
        gguf_files.write_model(weights := Path(folder, "model.gguf"), model, tokenizer)
        command = [
            *(program, "--model", str(weights), "--threads", str(torch.get_num_threads())),
            *("--parallel", str(len(asked)), "--ctx-size", str(len(asked) * slot), *FLOAT32),
        ]
        with running(command) as url:
            yield Peer(url, tokenizer)
