"""A server on loopback, and what it spends while other clients watch it."""

import http.client
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import urljoin

import psutil

from tests.support.cli import SHARDC
from tests.support.processes import free_port

MEMORY_CAP, OPEN_FILES, PATIENCE_SECONDS = 2 * 10**9, 1024, 600
LETTER = {"decoder": 81, "vision": 20}  # a token that is text at once


@dataclass(frozen=True)
class Post:
    path: str
    body: bytes
    content_type: str = "application/json"

    @classmethod
    def of(cls, path: str, **body: object) -> "Post":
        return cls(path, json.dumps(body, separators=(",", ":")).encode())


@dataclass(frozen=True)
class Server:
    model: str
    port: int
    process: psutil.Popen
    log: Path

    def connect(self, post: Post | None = None) -> http.client.HTTPConnection:
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        link.connect()
        if post:
            link.request("POST", urljoin("/v1/", post.path), post.body, {"Content-Type": post.content_type})
        return link

    def status_of(self, post: Post) -> int:
        with closing(self.connect(post)) as link, link.getresponse() as response:
            while response.read(2**20):
                pass
            return response.status

    def health(self) -> int:
        with closing(self.connect()) as link:
            link.request("GET", "/health")
            return link.getresponse().status

    def stream(self, tokens: int, **more: object) -> Post:
        always = {LETTER[self.model]: 100}
        return Post.of("completions", prompt="a", max_tokens=tokens, logit_bias=always, stream=True, **more)

    def memory(self, field: str) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))

    def children_memory(self) -> int:
        with suppress(psutil.Error):
            # Until a child runs its program, it shows its parent's memory.
            own = self.process.cmdline()
            return sum(child.memory_info().rss for child in self.process.children() if child.cmdline() != own)
        return 0


@contextmanager
def serving(model: str, bundle: Path) -> Iterator[Server]:
    port = free_port()
    command = ["prlimit", f"--nofile={OPEN_FILES}", SHARDC, "serve", str(bundle), "--port", port]
    with tempfile.NamedTemporaryFile() as log, psutil.Popen(command, stderr=log) as process:
        try:
            server = Server(model, int(port), process, Path(log.name))
            while "serving" not in server.log.read_text():
                if process.poll() is not None:
                    raise RuntimeError(server.log.read_text())
                time.sleep(0.1)
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@dataclass
class Spent:
    outcome: str = ""
    seconds: float = 0
    added_bytes: int = 0  # at the peak
    slowest_health: float = 0
    longest_gap: float = 0  # between another client's tokens, or its answers


def spent_on(server: Server, load: Callable[[Server], str], other: Post | None) -> Spent:
    """With `other`, /health and a second client are watched too. The server is killed at the memory cap."""
    spent, is_over, arrivals = Spent(), threading.Event(), []

    def watch_memory() -> None:
        while not is_over.wait(0.02):
            peak = max(server.memory("VmHWM"), server.memory("VmRSS") + server.children_memory())
            spent.added_bytes = max(spent.added_bytes, peak - before)
            if peak > MEMORY_CAP:
                server.process.kill()

    def watch_health() -> None:
        while not is_over.wait(0.05):
            asked = time.perf_counter()
            if server.health() != 200:
                raise OSError("/health failed")
            spent.slowest_health = max(spent.slowest_health, time.perf_counter() - asked)

    def be_other_client() -> None:
        while not is_over.is_set():
            with closing(server.connect(other)) as link, link.getresponse() as response:
                if response.status != 200:
                    raise OSError(f"the other client got {response.status}")
                while response.readline() and not is_over.is_set():
                    arrivals.append(time.perf_counter())

    with ThreadPoolExecutor() as threads:
        watchers = [threads.submit(watch) for watch in (watch_health, be_other_client) if other]
        while other and not arrivals and not watchers[1].done():
            time.sleep(0.01)
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
        before, began = server.memory("VmRSS"), time.perf_counter()
        watchers.append(threads.submit(watch_memory))
        try:
            spent.outcome = load(server)
            ended = time.perf_counter()
            spent.added_bytes = max(spent.added_bytes, server.memory("VmHWM") - before)
        finally:
            is_over.set()
    for watcher in watchers:
        watcher.result()
    times = [began, *(moment for moment in arrivals if began < moment < ended), ended]
    spent.seconds, spent.longest_gap = ended - began, max(late - early for early, late in pairwise(times))
    return spent
