"""`kinac`. Most cases call its `main` in this process, which saves starting Python."""

import os
import re
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from kit import ROOT, command, f32, i32, normal, run_main, same

import kina
from kina.backend import toolchain
from kina.compiler import build
from kina.tools.kinac import main

AD_SGD = ROOT / "examples/ad_sgd_step.kina"
TREES = """
let scale = 1 in
let f = fn(p: {w: tensor<F32, [2, 3]>, file: tensor<I32, []>}, x: tensor<F32, [2, 3]>) {
  {y: p.w * x * scale, file: p.file}
} in
let g = fn(x: tensor<F32, [2]>) { sqrt(x) } in
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trees.kina").write_text(TREES)


@pytest.fixture
def kinac(capsys):
    return lambda *words, status=0: run_main(main, capsys, words, status)


@pytest.mark.parametrize(
    "stage, pattern",
    [
        ("kina", r"%\S+(, %\S+|:2) = .?kina\.handle_reverse"),
        ("linalg", r"linalg\.generic"),
        ("llvm", r"define .*void @"),
        ("asm", r"\.text"),
        ("sexp", r"\(handle \(f w\) reverseMode\)"),
    ],
)
def test_emit(kinac, stage, pattern):
    assert re.search(pattern, kinac(AD_SGD, "--emit", stage))


def test_the_public_passes_reach_upstream(kinac):
    kinac(AD_SGD, "--emit", "kina", "-o", "demo.mlir")
    passes = "builtin.module(kina-reverse-ad,kina-destructure,convert-kina-to-linalg)"
    text = command("kina-opt", "demo.mlir", f"--pass-pipeline={passes}").stdout
    text = command(toolchain.find_toolchain().tools["mlir-opt"], input=text).stdout
    assert "linalg." in text and re.search(r"@step\(.*-> \(?tensor<4x8xf32>", text)


def test_stock_xdsl_opt_knows_the_dialect_and_passes(kinac):
    kinac(AD_SGD, "--emit", "kina", "-o", "demo.mlir")
    text = command("xdsl-opt", "demo.mlir", "-p", "kina-reverse-ad").stdout
    assert "kina.sub" in text and "handle_reverse" not in text


def test_defines_exports_and_prefix(kinac):
    kinac("trees.kina", "-o", "libx.so.1", "-D", "scale=0x10", "--export", "f", "--prefix", "my")
    library, ones = kina.load("libx.so.1"), np.ones((2, 3), "f")
    same(library.f({"w": ones, "file": 0}, ones)["y"], ones * 16)
    assert list(library) == ["f"] and "int32_t my_f(" in Path("libx.h").read_text()


def test_an_error_leaves_the_outputs_as_they_were(kinac):
    Path("bad.kina").write_text("let x = tensor<F32, [2]> in\nx + y")
    Path("lib.so").write_text("old")
    assert "bad.kina:2:5: error" in kinac("bad.kina", "-o", "lib.so", status=1)
    assert "none/x.d: No such" in kinac("trees.kina", "-o", "lib.so", "-MF", "none/x.d", status=1)
    assert "is a source" in kinac("trees.kina", "--emit", "kina", "-o", "trees.kina", status=1)
    assert Path("lib.so").read_text() == "old" and Path("trees.kina").read_text() == TREES
    assert sorted(os.listdir()) == ["bad.kina", "lib.so", "trees.kina"]


@pytest.mark.parametrize(
    "words, status, message",
    [
        ("", 2, "name a .kina"),
        ("trees.kina", 2, "say what to do"),
        ("trees.kina -o x.exe", 2, ".so, .o or .a"),
        ("trees.kina --check -D scale", 2, "NAME=NUMBER"),
        ("trees.kina --check --input x=1", 2, "need --run"),
        ("trees.kina --run --trap-nan", 2, "needs --interpret"),
        ("trees.kina --run --interpret --profile", 2, "builds nothing"),
        ("none.kina --check", 1, "none.kina"),
        ("trees.kina --check -D typo=1", 1, "typo"),
        ("trees.kina -o x.so --export h", 1, "`h`"),
        ("trees.kina -o x.so --prefix a-b", 1, "not a C identifier"),
        ("trees.kina --emit ptx", 1, "no `@device` code"),
        ("trees.kina --run", 1, "--entry among f, g"),
        ("trees.kina --run --entry g", 1, "--input x=FILE"),
        ("trees.kina --run --entry g --input y=1", 1, "`y` is not a parameter"),
        ("trees.kina --run --entry g --input x=none.npy", 1, "none.npy: No such file"),
        ("trees.kina --run --entry g --input x=trees.kina", 1, "not a .npy"),
        ("trees.kina --run --entry f --input p=0.5 --input x=1", 1, "`p.file` needs tensor<I32"),
    ],
)
def test_refusals(kinac, words, status, message):
    assert message in kinac(*words.split(), status=status)


def test_device_code_is_checked_and_emitted(kinac):
    assert kinac("trees.kina", "--check", "--placement", "device") == ""
    assert "#kina.device" in kinac("trees.kina", "--emit", "kina", "--placement", "device")


def test_make_rebuilds_when_an_import_changes_whatever_its_name(kinac):
    names = [f"{n}{c}x{c}" for n, c in enumerate(" \t!#$%&'()*+,:;<=>?@[]^`{|}~é")]
    for name in names:
        Path(name).write_text("let k = 2 in")
    imports = "".join(f'import "{name}" as a in\n' for name in names)
    Path("main.kina").write_text(f"{imports}full(F32, [], a.k)")
    kinac("main.kina", "--emit", "kina", "-o", "main.o", "-MF", "main.d")
    Path("Makefile").write_text("main.o:\n\ttrue\ninclude main.d\n")
    for name in names:
        assert command("make", "--question", check=False).returncode == 0
        os.utime(name, (2**32, 2**32))
        assert command("make", "--question", check=False).returncode == 1, name
        os.utime(name, (1, 1))
    for name in names:
        os.unlink(name)
    command("make")


@pytest.mark.parametrize("how", [[], ["--interpret"]])
def test_run_prints_results(kinac, how):
    w, lr = "(tensor F32 [4 8] @host)", "(tensor F32 [1 1] @host)"
    step = "(sub w (mul (broadcast [4 8] lr) g))"
    Path("s.sexp").write_text(f"(let w {w} (let g {w} (let lr {lr} {step})))")
    printed = kinac("s.sexp", "--run", *how, "--input=w=1", "--input=g=0.5", "--input=lr=0.5")
    assert printed.startswith("result: tensor<F32, [4, 8]>\n") and printed.count("0.75") == 32


def test_the_interpreter_differentiates(kinac):
    assert "1.25" in kinac(AD_SGD, "--run", "--interpret", "--input=w=1", "--input=lr=0.25")


def test_trap_nan_names_the_line(kinac):
    words = ["trees.kina", "--run", "--entry=g", "--input=x=-1", "--interpret"]
    assert "nan" in kinac(*words)
    assert "trees.kina:6" in kinac(*words, "--trap-nan", status=1)


def test_a_fault_in_a_library_function_names_the_users_line(kinac):
    Path("nan.kina").write_text("import nn in\nnn.softmax(full(F32, [2], -inf))")
    assert "nan.kina:2" in kinac("nan.kina", "--run", "--interpret", "--trap-nan", status=1)


def test_a_file_without_exports_checks_and_does_not_build(kinac):
    Path("generic.kina").write_text("let f = fn(x) { x } in")
    kinac("generic.kina", "--check")
    assert "no export to build" in kinac("generic.kina", "-o", "generic.so", status=1)


@pytest.mark.parametrize(
    "inputs",
    [
        ["p=p.npz", "x=x.npy"],
        ["p=p.safetensors", "x=swapped.npy"],
        ["p=0", "p.w=w.npy", "p.file=7", "x=all.npz"],
        ["all.npz"],
    ],
)
def test_inputs_from_files(kinac, inputs):
    w, x = normal(2, 3, dtype="f"), normal(2, 3, dtype="f")
    kina.save_tree("p.safetensors", {"w": w, "file": i32(7)})
    np.savez("p.npz", **{"w": w, "p.file": i32(7)})
    np.savez_compressed("all.npz", **{"p.w": w, "p.file": i32(7), "x": x})
    for name, array in {"w": w, "x": x, "swapped": np.asfortranarray(x, ">f4")}.items():
        np.save(name, array)
    words = ["trees.kina", "--run", "--entry=f", *(f"--input={word}" for word in inputs)]
    kinac(*words, "-o", "out.npz")
    kinac(*words, "-o", "out.safetensors")
    for got in dict(np.load("out.npz")), kina.load_tree("out.safetensors")[0]:
        same(got, {"y": w * x, "file": i32(7)})


def test_input_files_that_are_wrong(kinac):
    words = ["trees.kina", "--run", "--entry=g", "--input=x=x.npy"]
    np.save("x.npy", np.array([{}, {}]), allow_pickle=True)
    assert "Object arrays cannot be loaded" in kinac(*words, status=1)
    np.save("x.npy", np.ones(2))
    assert "float64" in kinac(*words, status=1)
    np.save("x.npy", f32([4, 9]))
    kinac(*words, "-o", "y.npy")
    same(np.load("y.npy"), f32([2, 3]))
    data = Path("x.npy").read_bytes()
    for damaged in data[:-1], data[:20], data.replace(b"(2,)", b"(2,("), b"PK\x03\x04":
        Path("x.npy").write_bytes(damaged)
        assert "cannot read x.npy" in kinac(*words, status=1)


def test_doctor(kinac):
    assert re.search(r"mlir-opt +/.*trial +built and ran", kinac("--doctor"), re.DOTALL)


def fake_tool(name, prints):
    Path(name).write_text(f"#!/bin/sh\necho '{prints}'\n")
    Path(name).chmod(0o755)


@pytest.mark.parametrize(
    "suffix, version, llc, message",
    [
        ("", None, None, "cannot find"),
        ("", 17, 17, "mlir-opt is of LLVM 17"),
        ("-19", 19, 19, "mlir-opt-19 is of LLVM 19"),
        ("-23", 23, 22, "llc-23 is of LLVM 22, and must read what opt of LLVM 23 writes"),
    ],
)
def test_a_missing_or_old_toolchain(kinac, tmp_path, monkeypatch, suffix, version, llc, message):
    for tool in toolchain.LLVM_TOOLS if version else []:
        fake_tool(tool + suffix, f"LLVM version {llc if tool == 'llc' else version}.0.1")
    monkeypatch.setenv("KINA_LLVM_BIN", str(tmp_path))
    for words in ["trees.kina", "-o", "x.so"], ["--doctor"]:
        error = kinac(*words, status=1)
        assert message in error and "apt-get install" in error
    kinac("trees.kina", "--check")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="any GCC serves aarch64")
def test_an_old_c_compiler(kinac, tmp_path, monkeypatch):
    fake_tool("cc", "#define __GNUC__ 10")
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    for words in ["trees.kina", "-o", "x.so"], ["--doctor"]:
        assert "cc is GCC 10, and Kina needs GCC 11" in kinac(*words, status=1)


@pytest.mark.parametrize("tool", ["kinac", "kina_opt"])
def test_ctrl_c_during_imports_is_quiet(tool):
    script = f"""if True:
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        is_large = lambda event, details: event == "import" and details[0] in ("numpy", "xdsl")
        sys.addaudithook(lambda *what: is_large(*what) and signal.raise_signal(signal.SIGINT))
        from kina.tools.start import {tool}
        {tool}()"""
    result = command("python", "-c", script, check=False)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


@pytest.mark.parametrize(
    "source, size", [("x", "16.0 GiB"), ("sum(matmul(x, x))", r"\d{5} MB")], ids=["result", "arena"]
)
def test_out_of_memory_gives_the_size(source, size):
    Path("p.kina").write_text(f"let x = iota(F32, [65536, 65536], 0) in {source}")
    result = command("sh", "-c", "ulimit -v 8000000; kinac p.kina --run", check=False)
    assert re.search(f"out of memory: .*{size}", result.stderr)


@pytest.mark.parametrize(
    "fault, kept", [(lambda _: "not MLIR", "build/program.mlir"), (lambda _: 1 / 0, "report.txt")]
)
def test_an_internal_error_keeps_a_reproducer(kinac, tmp_path, monkeypatch, fault, kept):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(build, "to_text", fault)
    error = kinac("trees.kina", "-o", "x.so", status=1)
    reproducer = Path(error.split()[-1])
    assert error.startswith("internal error") and "Traceback" not in error
    assert (reproducer / "source0.kina").read_text() == TREES and (reproducer / kept).exists()


def test_no_output_replaces_a_handwritten_header_or_another_output(kinac):
    Path("mine.h").write_text("int mine(void);")
    assert "will not be overwritten" in kinac(AD_SGD, "-o", "mine.o", status=1)
    assert "another of the outputs" in kinac(AD_SGD, "-o", "new.o", "-MF", "./new.h", status=1)
    assert Path("mine.h").read_text() == "int mine(void);"
    assert sorted(os.listdir()) == ["mine.h", "trees.kina"]


def test_instances_on_the_command_line(kinac):
    Path("g.kina").write_text("let f = fn<T, s>(x: tensor<T, s>) { x + 1 } in")
    exports = ["--export", "a = f<I32, [2, 1]>, b=f<F32,[]>"]
    assert "[[3],\n [3]]" in kinac("g.kina", *exports, "--run", "--entry", "a", "--input", "x=2")


@pytest.mark.parametrize("file", ["-", "/dev/stdin"])
def test_source_from_a_pipe_imports_from_the_working_folder(file):
    source = 'import "trees.kina" as t in t.g(constant(F32, [4, 9]))'
    assert "[2.0, 3.0]" in command("kinac", file, "--run", input=source).stdout


def test_source_from_the_command_line(kinac):
    assert "<command line>:1:3: error" in kinac("-e", "1+nothing", "--check", status=1)
    assert "-e takes the place of a file" in kinac("-e", "1", "trees.kina", "--check", status=2)
    kinac("-e", "-ones(F32,[])", "-o", "libone.so", "-MF", "one.d")
    assert "int32_t one_main(" in Path("libone.h").read_text()


def test_standard_input_is_formatted_to_standard_output():
    assert command("kinac", "--format", "-", input="let  x=1 in").stdout == "let x = 1 in\n"
