import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sharding.cache import CompileCache, save_reproducer
from sharding.files import key_of

KEY = key_of("module")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def age(paths, seconds):
    for path in paths:
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_a_key_follows_content_and_the_bounds_between_parts():
    assert key_of({"a": 1, "b": (2,)}) == key_of({"b": [2], "a": 1})
    assert len({key_of("ab", "c"), key_of("a", "bc"), key_of(1), key_of("1"), key_of(1.0), key_of(True)}) == 6


def test_what_was_put_is_there_for_the_next_export():
    assert CompileCache().get(KEY) is None
    CompileCache().put(KEY, b"code")
    assert CompileCache().get(KEY) == b"code"
    assert CompileCache().get(key_of("another")) is None


def test_a_disabled_cache_neither_writes_nor_reads(folder):
    CompileCache(enabled=False).put(KEY, b"code")
    assert not folder.exists()
    CompileCache().put(KEY, b"code")
    assert CompileCache(enabled=False).get(KEY) is None


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-1], lambda old: old[:-1] + b"!"])
def test_a_damaged_entry_misses_and_is_replaced(folder, damage):
    cache = CompileCache()
    cache.put(KEY, b"code")
    (entry,) = files_in(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get(KEY) is None
    cache.put(KEY, b"code")
    assert cache.get(KEY) == b"code"


def test_an_entry_under_another_name_misses(folder):
    cache = CompileCache()
    cache.put(KEY, b"code")
    cache.put(key_of("another"), b"other code")
    first, second = files_in(folder)
    first.write_bytes(second.read_bytes())
    assert {cache.get(KEY), cache.get(key_of("another"))} in ({b"code", None}, {b"other code", None})


def test_the_entries_used_longest_ago_go_first(folder):
    cache = CompileCache(limit=3500)
    for name in "abc":
        cache.put(key_of(name), bytes(1000))
        age(files_in(folder), 10)
    cache.get(key_of("a"))
    cache.put(key_of("d"), bytes(1000))
    cache.put(key_of("too large"), bytes(4000))
    assert [name for name in "abcd" if cache.get(key_of(name))] == ["a", "c", "d"]
    assert cache.usage().bytes <= 3500


def test_concurrent_writers_readers_and_clearing_give_whole_entries_or_none():
    def churn(worker):
        cache, hits = CompileCache(limit=350_000), 0
        for turn in range(60):
            number = (worker + turn) % 5
            data = bytes([number]) * 100_000
            cache.put(key_of(number), data)
            found = cache.get(key_of(number))
            assert found in (data, None)
            hits += found is not None
            if turn == 30:
                cache.clear()
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(churn, range(4))) > 0


def test_a_folder_that_cannot_be_made_only_misses(folder):
    folder.write_text("a file")
    cache = CompileCache()
    cache.put(KEY, b"code")
    assert (cache.get(KEY), cache.usage().entries) == (None, 0)


def put_past_a_file_size_limit(on_overflow):
    script = f"""
import resource, signal
from sharding.cache import CompileCache
signal.signal(signal.SIGXFSZ, signal.{on_overflow})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
CompileCache().put("{KEY}", bytes(5000))
"""
    return subprocess.run([sys.executable, "-c", script]).returncode


def test_a_write_that_fails_keeps_the_old_entry_and_leaves_nothing(folder):
    CompileCache().put(KEY, b"code")
    before = files_in(folder)
    assert put_past_a_file_size_limit("SIG_IGN") == 0
    assert files_in(folder) == before
    assert CompileCache().get(KEY) == b"code"


def test_what_a_killed_writer_left_is_never_read_and_goes_in_time(folder):
    assert put_past_a_file_size_limit("SIG_DFL") < 0
    (left,) = files_in(folder)
    cache = CompileCache()
    assert cache.get(KEY) is None
    cache.put(KEY, b"code")
    assert left.exists()  # it might be another export's, still being written
    age([left], 86400)
    cache.put(KEY, b"code")
    assert not left.exists()


def test_eviction_and_clearing_touch_only_the_caches_own_files(folder):
    cache = CompileCache(limit=1500)
    cache.put(KEY, bytes(1000))
    save_reproducer("0123456789abcdef", b"source", b"report")
    theirs = {place / "notes.log" for place in (folder, *(path.parent for path in files_in(folder)))}
    for path in theirs:
        path.write_bytes(bytes(5000))
    cache.put(key_of("another"), bytes(1000))
    cache.clear()
    assert files_in(folder) == theirs
