"""The build cache."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kit import command, f32, same

import kina
from kina.backend import cache
from kina.compiler import cached
from kina.targets.cpu import gemm

PROGRAM = 'import "part.kina" as part in let n = 1 in full(F32, [], n * part.k)'
KEY = cache.key_of("an entry")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache of this test's own."""
    monkeypatch.setenv("KINA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache" / "v1"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "part.kina").write_text("let k = 2 in")
    (tmp_path / "main.kina").write_text(PROGRAM)
    return tmp_path / "main.kina"


@pytest.fixture
def builds(monkeypatch):
    """The requests that were not found in the cache."""
    requests, build = [], cached._compiled
    monkeypatch.setattr(cached, "_compiled", lambda r, make: requests.append(r) or build(r, make))
    return requests


def script(program):
    return f"import sys, kina; print(kina.compile({str(program)!r}).main(), 'xdsl' in sys.modules)"


def test_a_hit_imports_no_compiler(program):
    kina.compile(program)
    assert command(sys.executable, "-c", script(program)).stdout == "2.0 False\n"


def test_whatever_a_build_depends_on_is_in_its_key(program, builds, monkeypatch):
    def built_once(want, **options):
        builds.clear()
        for _ in range(2):
            same(kina.compile(program, **options).main(), f32(want))
        assert len(builds) == 1

    built_once(2)
    built_once(6, defines={"n": np.int64(3)})
    built_once(6, defines={"n": 3.0})
    built_once(2, exports=["main"])
    (program.parent / "part.kina").write_text("let k = 5 in")
    built_once(5)
    program.write_text(PROGRAM + " + 1")
    built_once(6)
    for module, part in (cache, "compiler_identity"), (cached, "host_identity"):
        monkeypatch.setattr(module, part, lambda: "another")
        built_once(6)
    monkeypatch.setenv("CC", "cc -g")
    built_once(6)


def test_the_kernels_of_products_are_generated_once(monkeypatch):
    product = "let f = fn(x: tensor<F32, [{0}, {0}]>) {{ x.matmul(x) }} in"
    kina.compile_source(product.format(32))
    monkeypatch.setattr(gemm, "kernels_mlir", lambda *_: pytest.fail("generated again"))
    ones = np.ones((33, 33), np.float32)
    same(kina.compile_source(product.format(33)).f(ones), 33 * ones)


def test_an_import_is_followed_through_links_and_working_folders(program, tmp_path, monkeypatch):
    other = tmp_path / "other"
    other.mkdir()
    (tmp_path / "seven.kina").write_text("let k = 7 in")
    monkeypatch.chdir(tmp_path)
    same(kina.compile_source(PROGRAM).main(), f32(2))
    monkeypatch.chdir(other)
    for target, want in ("seven.kina", 7), ("part.kina", 2):
        (other / "part.kina").unlink(missing_ok=True)
        (other / "part.kina").symlink_to(tmp_path / target)
        same(kina.compile_source(PROGRAM).main(), f32(want))


def test_concurrent_and_killed_and_truncated_builds(program, folder):
    victim = subprocess.Popen(
        [sys.executable, "-c", script(program)], env={**os.environ, "TMPDIR": str(program.parent)}
    )
    while victim.poll() is None and len(list(folder.glob("*"))) < 3:
        pass
    victim.kill()
    victim.wait()
    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(lambda _: command(sys.executable, "-c", script(program)), range(3))
    assert [run.stdout.split()[0] for run in runs] == ["2.0"] * 3
    loaded = kina.compile(program)
    for entry in folder.iterdir():
        os.truncate(entry, entry.stat().st_size // 2)
    same((kina.compile(program).main(), loaded.main()), (f32(2), f32(2)))


def test_a_cache_that_cannot_be_made_gives_way_to_a_temporary_one(folder, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, so that not even root can make a folder in it")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("KINA_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    cache.write(KEY, b"kept")
    assert cache.read(KEY) == b"kept" and cache.usable_folder().parent == tmp_path


def test_a_build_needs_no_cache(program, monkeypatch):
    monkeypatch.setattr(cache, "usable_folder", lambda: None)
    same(kina.compile(program).main(), f32(2))


def test_entries_are_private_and_others_are_not_trusted(folder):
    cache.write(KEY, b"code")
    assert folder.stat().st_mode & 0o077 == (folder / KEY).stat().st_mode & 0o077 == 0
    (folder / KEY).chmod(0o666)
    assert cache.read(KEY) is None
    folder.chmod(0o777)
    assert cache.usable_folder() != folder


def test_the_least_recently_used_entries_go_and_no_other_file(folder, monkeypatch):
    monkeypatch.setenv("KINA_CACHE_MB", "1")
    keys = [cache.key_of(n) for n in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.write(key, bytes(300_000))
        os.utime(folder / key, (age, age))
    for name in "notes.txt", f".{KEY}.ab12.tmp":
        (folder / name).write_bytes(bytes(2 << 20))
        os.utime(folder / name, (0, 0))
    cache.read(keys[0])
    cache.write(keys[3], bytes(300_000))
    assert set(os.listdir(folder)) == {keys[0], keys[2], keys[3], "notes.txt"}
