"""Whether any one client can hurt the others, measured on a fresh server for each case."""

import http.client
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import click

from sharding.runtime.server.app import Policy
from sharding.runtime.server.serving import FAREWELL_SECONDS, UNLOAD_SECONDS

from . import cases
from .bundles import CONTEXT, bundle_of
from .cases import Case
from .watching import Post, Server, Spent, serving, spent_on

HEALTH_SECONDS, GAP_SECONDS = 0.5, 1
REFUSAL_SECONDS, REFUSAL_BYTES = 1, 200 * 10**6
TENFOLD_COST = 12
NOISE_BYTES = 5 * 10**6  # the allocator's own; less counts as this much
SHUTDOWN_SECONDS = Policy.shutdown_seconds + FAREWELL_SECONDS + UNLOAD_SECONDS + 1

Row = tuple[list[str], list[str]]  # its cells, and the goals that it misses


def _usual_request(server: Server) -> Post:
    if server.model == "encoder":
        return cases.embedding("a few words")
    return cases.sound(1) if server.model == "speech" else server.stream(2000)


def _spent(server: Server, request: Post | cases.Load, is_watched: bool) -> Spent:
    load = (lambda server: str(server.status_of(request))) if isinstance(request, Post) else request
    return spent_on(server, load, _usual_request(server) if is_watched else None)


def _at_limit(case: Case, work: Path) -> Row:
    request = case.build()
    with serving(case.model, bundle_of(case.model, work)) as server:
        try:
            spent = _spent(server, request, is_watched=True)
        except (OSError, http.client.HTTPException) as error:
            return [case.name, *["-"] * 5], [f"{error!r}, exit status {server.process.poll()}"]
        is_refusal = spent.outcome.startswith("4")
        most_bytes = REFUSAL_BYTES if is_refusal else case.most_bytes
        goals = {
            case.outcome: spent.outcome == case.outcome,
            "time": not is_refusal or spent.seconds <= REFUSAL_SECONDS,
            "memory": most_bytes is None or spent.added_bytes <= most_bytes,
            "/health": spent.slowest_health <= HEALTH_SECONDS,
            "other client": spent.longest_gap <= GAP_SECONDS,
            "a quiet log": "Traceback" not in server.log.read_text(),
        }
    times = [f"{seconds:.2f}" for seconds in (spent.seconds, spent.slowest_health, spent.longest_gap)]
    cells = [case.name, spent.outcome, times[0], f"{spent.added_bytes / 1e6:.0f}", *times[1:]]
    return cells, [goal for goal, is_met in goals.items() if not is_met]


def _tenfold(name: str, work: Path) -> Row:
    build, size, model = cases.GROWING[name]
    with serving(model, bundle_of(model, work)) as server:
        # The first, of another size, warms the server up without filling its caches for the others.
        _, usual, large = (_spent(server, build(count), False) for count in (size // 2, size, 10 * size))
    time_ratio = large.seconds / usual.seconds
    memory_ratio = max(large.added_bytes, NOISE_BYTES) / max(usual.added_bytes, NOISE_BYTES)
    goals = {
        "200": usual.outcome == large.outcome == "200",
        "time": time_ratio <= TENFOLD_COST,
        "memory": memory_ratio <= TENFOLD_COST,
    }
    cells = [f"{size:,} {name}", f"{usual.seconds:.3f}", f"{time_ratio:.1f}", f"{memory_ratio:.1f}"]
    return cells, [goal for goal, is_met in goals.items() if not is_met]


def _sigterm(work: Path) -> Row:
    with serving("decoder", bundle_of("decoder", work)) as server, ExitStack() as links:
        openings = [b"", b"POST /v1", cases.request_head(9), cases.unread_stream(server)]
        for opening in openings:
            links.enter_context(closing(server.connect())).sock.sendall(opening)
        endless = links.enter_context(closing(server.connect(cases.completion(max_tokens=CONTEXT - 1))))
        time.sleep(3)
        began = time.perf_counter()
        server.process.send_signal(signal.SIGTERM)
        answer, status = endless.getresponse().status, server.process.wait(2 * SHUTDOWN_SECONDS)
        seconds = time.perf_counter() - began
    goals = {"time": seconds <= SHUTDOWN_SECONDS, "503": answer == 503, "143": status == 143}
    cells = ["silent, half sent, not reading and endless", f"{seconds:.1f}", str(status)]
    return cells, [goal for goal, is_met in goals.items() if not is_met]


def _print_table(columns: list[str], rows: Iterator[Row]) -> int:
    """Gives the number of rows that miss a goal."""
    print(f"\n| {' | '.join(columns)} | misses |\n{'|---' * (len(columns) + 1)}|")
    failed = 0
    for cells, misses in rows:
        print(f"| {' | '.join(cells)} | {', '.join(misses)} |", flush=True)
        failed += bool(misses)
    return failed


@click.command()
@click.argument("words", nargs=-1)
@click.option("--work", type=Path, default="out/check-server", help="Where the bundles are kept.")
def main(words: tuple[str, ...], work: Path) -> None:
    """Send requests at and past every limit, and print what they cost as Markdown tables.

    The server has 1,024 open files, and is killed at 2 GB. WORDS choose the cases that have one of them in
    their name or model; `tenfold` and `SIGTERM` choose those tables. The status is 1 if a goal is missed.
    """

    def is_chosen(*names: str) -> bool:
        return not words or any(word in name for word in words for name in names)

    failed = _print_table(
        ["request", "outcome", "s", "added MB", "slowest /health, s", "another client's longest wait, s"],
        (_at_limit(case, work) for case in cases.AT_LIMITS if is_chosen(case.name, case.model)),
    )
    failed += _print_table(
        ["usual request", "s", "tenfold: times the time", "times the memory"],
        (_tenfold(name, work) for name in cases.GROWING if is_chosen(name, "tenfold")),
    )
    if is_chosen("SIGTERM"):
        failed += _print_table(["clients at SIGTERM", "s to exit", "status"], iter([_sigterm(work)]))
    sys.exit(1 if failed else 0)


main()
