"""`kina.load`."""

import sys

import pytest
from kit import command, f32, same

import kina


def build(folder, factor):
    (folder / "p.kina").write_text(f"let f = fn(x: tensor<F32, [1]>) {{ x * {factor} }} in")
    command("kinac", "p.kina", "-o", "libp.so", cwd=folder)
    return folder / "libp.so"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("load"), 2)


def test_loading_needs_neither_xdsl_nor_the_toolchain(library):
    script = f"""
import sys, numpy, kina
assert kina.load({str(library)!r}).f(numpy.ones(1, 'f')) == 2
assert 'xdsl' not in sys.modules
"""
    command(sys.executable, "-c", script, env={"PATH": "", "KINA_LLVM_BIN": library.parent})


def test_a_rebuilt_library_gives_the_new_code_and_the_old_one_lives_on(library, tmp_path):
    path = build(tmp_path, 3)
    old = kina.load(path)
    path.write_bytes(library.read_bytes())
    same((old.f(f32([1])), kina.load(path).f(f32([1]))), (f32([3]), f32([2])))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda data: b"", "not a shared library"),
        (lambda data: b"let x = 1 in\n" * 20, "not a shared library"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data.replace(b"kina_signatures", b"some_other_name"), "not a Kina library"),
        (lambda data: data.replace(b'{"format":2', b'{"format":9'), "format 9.*upgrade"),
        (lambda data: data.replace(b'"functions":', b'"functions";'), "damaged"),
        (lambda data: data[:18] + b"\x28\0" + data[20:], "built for another processor"),
    ],
)
def test_a_file_that_is_not_a_library_of_this_kina(library, tmp_path, change, message):
    (tmp_path / "bad.so").write_bytes(change(library.read_bytes()))
    with pytest.raises(kina.LoadError, match=message):
        kina.load(tmp_path / "bad.so")


def test_a_missing_file(tmp_path):
    with pytest.raises(kina.LoadError, match=r"none\.so: No such file"):
        kina.load(tmp_path / "none.so")
