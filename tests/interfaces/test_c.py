"""The C interface, through programs that know only the header."""

import os
import re
from pathlib import Path

import pytest
from kit import VALGRIND, command, needs

from kina.tools.kinac import main

HERE = Path(__file__).parent / "c"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
C11, CXX17 = ["cc", "-std=c11", "-x", "c"], ["c++", "-std=c++17", "-x", "c++"]
PORTABLE_CASES = ["descriptors", "overlaps", "trees", "threads", "rounding", "bad_index"]
THREADS = {"KINA_NUM_THREADS": 3}
IS_X86 = os.uname().machine == "x86_64"


def kinac(*words):
    assert main([str(word) for word in words]) == 0


def link(folder, source, *libraries, compiler=C11):
    needs(compiler[0])
    flags = [*STRICT, "-D_DEFAULT_SOURCE", "-I.", f"-I{HERE}", "-pthread", f"-Wl,-rpath,{folder}"]
    command(*compiler, *flags, source, "-x", "none", *libraries, "-lm", "-o", "main", cwd=folder)
    return folder / "main"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    kinac(HERE / "guest.kina", "-o", folder / "libguest.so")
    link(folder, HERE / "caller.c", "libguest.so").rename(folder / "caller")
    return folder


@pytest.mark.parametrize("case", [*PORTABLE_CASES, "forks", "no_memory"])
def test_from_c(built, case):
    command(built / "caller", case, env=THREADS)


def test_from_cxx(built):
    command(link(built, HERE / "caller.c", "libguest.so", compiler=CXX17), *PORTABLE_CASES)


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    kinac(HERE / "sized.kina", "-o", folder / "libsized.so")
    link(folder, HERE / "sized.c", "libsized.so").rename(folder / "caller")
    return folder


@pytest.mark.parametrize(
    "case", ["descriptors", "trees", "listed", "threads", "memory", "thread_count"]
)
def test_run_time_sizes(sized, case):
    command(sized / "caller", case, env={"KINA_NUM_THREADS": 5})


def test_run_time_sizes_from_cxx(sized):
    command(link(sized, HERE / "sized.c", "libsized.so", compiler=CXX17), "trees", "listed")


def test_closing_leaves_nothing_behind(built):
    command(link(built, HERE / "reopen.c", "-ldl"), cwd=built, env=THREADS)


def test_a_library_needs_only_libc_and_shows_only_its_interface(built):
    needed = re.findall(r"NEEDED\s+(\S+)", command("objdump", "-p", built / "libguest.so").stdout)
    assert needed and all(re.match(r"lib(c|m|pthread|dl)\.so|ld-linux", name) for name in needed)
    symbols = command("nm", "-D", "--defined-only", built / "libguest.so").stdout.split()[2::3]
    others = {name for name in symbols if not name.startswith("guest_")}
    assert others == {"kina_signatures", "kina_python"} and len(symbols) == 16


def test_two_libraries_link_statically_into_one_program(tmp_path):
    for name, output, factor in ("a", "a.o", 2), ("b", "libb.a", 3):
        source = f"let f = fn(x: tensor<F32, [64, 64]>) {{ matmul(x, x) + {factor} }} in"
        (tmp_path / f"{name}.kina").write_text(source)
        kinac(tmp_path / f"{name}.kina", "-o", tmp_path / output)
    (tmp_path / "both.c").write_text("""
        #include "a.h"
        #include "libb.h"
        int main(void) {
          static float data[64 * 64];
          kina_memref_f32_2 x = kina_view_f32_2(data, 64, 64);
          return a_f(&x, &x) || b_f(&x, &x) || data[0] != 64 * 2 * 2 + 3;
        }
    """)
    command(link(tmp_path, "both.c", "a.o", "libb.a"))


def test_aarch64(tmp_path):
    needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    kinac(HERE / "guest.kina", "-o", tmp_path / "libguest.a", "--cpu", "aarch64")
    compiler = ["aarch64-linux-gnu-gcc", "-static"]
    caller = link(tmp_path, HERE / "caller.c", "libguest.a", compiler=compiler)
    command("qemu-aarch64", caller, *PORTABLE_CASES, env=THREADS)


@pytest.mark.skipif(not IS_X86, reason="needs an x86-64 compiler")
@pytest.mark.parametrize(
    "cpu, enough, too_old",
    [
        ("x86-64-v2", "Nehalem", "core2duo"),
        ("x86-64-v3", "Haswell", "IvyBridge"),
        ("x86-64-v4", None, "Haswell"),
    ],
)
def test_a_level_runs_on_its_processors_and_is_refused_on_older_ones(
    tmp_path, cpu, enough, too_old
):
    needs("qemu-x86_64")
    kinac(HERE / "guest.kina", "-o", tmp_path / "libguest.so", "--cpu", cpu)
    caller = link(tmp_path, HERE / "caller.c", "libguest.so")
    command("qemu-x86_64", "-cpu", too_old, caller, "old_cpu")
    if enough:  # QEMU has no AVX-512.
        command("qemu-x86_64", "-cpu", enough, caller, *PORTABLE_CASES, env=THREADS)


def test_valgrind_finds_no_invalid_access_or_leak(tmp_path):
    needs("valgrind")
    cpu = "x86-64-v2" if IS_X86 else "native"
    kinac(HERE / "guest.kina", "-o", tmp_path / "libguest.so", "--cpu", cpu)
    caller = link(tmp_path, HERE / "caller.c", "libguest.so")
    command(*VALGRIND, caller, "descriptors", "overlaps", "trees", "threads", env=THREADS)


AWKWARD_NAMES = """
    int class new errno NULL EOF linux I bool int32_t size_t INT32_MAX KINA_OK tree memory result
    result_0 kina_memref_f32_1 free __x _X _0 a_b x_BYTES static_f static_f_p
""".split()  # noqa: SIM905


def test_the_header_is_valid_whatever_the_names(tmp_path):
    names = ", ".join(f"{name}: T" for name in AWKWARD_NAMES)
    functions = ["assert", "cast", "f_p", "f_p_alloc", "f_trees"]
    (tmp_path / "static.kina").write_text(
        "type T = tensor<F32, [1]> in\n"
        + "".join(f"let {name} = fn(x: T) {{ x }} in\n" for name in functions)
        + f"let f = fn(p: {{{names}}}, a: {{b: T}}, {names}) {{ (p, int) }} in\n"
        + "let nothing = fn(e: {}) { e } in"
    )
    kinac(tmp_path / "static.kina", "-o", tmp_path / "static.o")
    includes = ["assert", "errno", "limits", "math", "stdbool", "stdio", "complex"]
    text = "".join(f"#include <{name}.h>\n" for name in includes) + '#include "static.h"\n' * 2
    (tmp_path / "user.c").write_text(text + "int main(void) { return !static_assert_(0, 0); }\n")
    for compiler in C11, ["cc", "-std=gnu11"], CXX17:
        command(link(tmp_path, "user.c", "static.o", compiler=compiler))


@pytest.mark.parametrize(
    "stem, export, symbol",
    [
        ("my model-v1.2", "f", "my_model_v1_2_f"),
        ('2 "é" $(x) *?\\', "f", "kina_2_______x______f"),
        ("kina", "parallel", "kina_parallel_"),
        ("pthread", "create", "pthread_create_"),
    ],
)
def test_the_symbols_are_valid_whatever_the_file_name(tmp_path, stem, export, symbol):
    (tmp_path / f"{stem}.kina").write_text(f"let {export} = fn(x: tensor<F32, []>) {{ x }} in")
    kinac(tmp_path / f"{stem}.kina", "-o", tmp_path / "lib.so")
    (tmp_path / "user.c").write_text(
        f'#include "lib.h"\nint main(void) {{ return {symbol}(0, 0) != KINA_BAD_DESCRIPTOR; }}\n'
    )
    command(link(tmp_path, "user.c", "lib.so"))


def test_a_program_lists_and_calls_instances_that_share_weights(tmp_path):
    (tmp_path / "model.kina").write_text("""
        let f = fn<b>(p: {w: tensor<F32, [3]>}, x: tensor<F32, [b, 3]>) {
          sum(x * p.w.broadcast([b, 3]), 1)
        } in""")
    kinac(tmp_path / "model.kina", "--export", "one=f<1>,four=f<4>", "-o", tmp_path / "model.a")
    for compiler in C11, CXX17:
        printed = command(link(tmp_path, HERE / "instances.c", "model.a", compiler=compiler)).stdout
        assert printed == "one p.w F32 2 1 12: 6\nfour p.w F32 2 4 48: 6 2 3 2\n"


@pytest.mark.parametrize("names", [("enc/model", "dec/model"), ("模型", "网络")])
def test_headers_that_clash_do_not_compile_together(tmp_path, capsys, names):
    for number, name in enumerate(names):
        (source := tmp_path / f"{name}.kina").parent.mkdir(exist_ok=True)
        source.write_text(f"let f = fn(x: tensor<F32, []>) {{ x + {number + 1} }} in")
        kinac(source, "-o", tmp_path / f"lib{number}.o")
        assert ("--prefix" in capsys.readouterr().err) != name.isascii()
    both = '#include "lib0.h"\n#include "lib1.h"\n'
    result = command(*C11, "-fsyntax-only", "-", input=both, cwd=tmp_path, check=False)
    assert result.returncode and "#error" in result.stderr and "--prefix" in result.stderr
