"""The files that `plan` writes beside its answer."""

from pathlib import Path

from sharding.errors import InputError
from sharding.plan.report.lock import is_lock, render_lock
from sharding.plan.report.own_files import check_replaceable, save
from sharding.plan.report.page import is_page, render_page
from sharding.plan.types import Plan


def write_outputs(plan: Plan, html: Path | None, lock: Path | None, checked: Path | None) -> None:
    """Nothing is written unless everything may be."""
    if lock and checked and lock.resolve() == checked.resolve():
        hint = "a check that rewrites its lock passes the next time; use one or the other"
        raise InputError(f"--lock and --check both name {lock}", hint=hint)
    if lock and html and lock.resolve() == html.resolve():
        raise InputError(f"--lock and --html both name {lock}", hint="give each a file of its own")
    texts = {}
    if html:
        check_replaceable(html, is_page, "a page from `shardc plan --html`")
        texts[html] = render_page(plan)
    if lock:
        check_replaceable(lock, is_lock, "a lock of a plan")
        texts[lock] = render_lock(plan)
    for path, text in texts.items():
        save(path, text)
