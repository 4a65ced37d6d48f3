"""A program past a limit is refused within 4 GB, and one below builds with work in proportion."""

import sys

import numpy as np
import pytest
from kit import ROOT, command
from sampling import long_param

import kina
from kina import frontend
from kina.backend.toolchain import find_toolchain
from kina.compiler.pipeline import lower
from kina.targets.cpu.processors import find_processor

X = "let x = tensor<F32, [8]> in "
BOMBS = {
    "self-application": "(fn(f) { f(f) })(fn(f) { f(f) })",
    "inlining": X + "let f = sin in " + "let f = fn(a) { f(f(a)) } in " * 60 + "f(x)",
    "nesting": "(" * 1_000_000,
    "numbers": "fold(fn(n, _) { n * n }, 2, range(100))",
    "trees": "let t = 1 in " + "let t = (t, t) in " * 100,
    "bytes": X + "x.broadcast([1000000, 1000000, 8])",
}
CAPPED_KINAC = """
import resource, sys
from kina.tools.kinac import main
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
print(*(main([file, "-o", "out.so"]) for file in sys.argv[1:]))
"""


def test_refusals_fit_in_4_gb(tmp_path):
    for name, text in BOMBS.items():
        (tmp_path / f"{name}.kina").write_text(text)
    files = [f"{name}.kina" for name in BOMBS]
    result = command(sys.executable, "-c", CAPPED_KINAC, *files, cwd=tmp_path)
    assert result.stdout.split() == ["1"] * len(BOMBS)
    assert result.stderr.count("[K90") == len(BOMBS), result.stderr


@pytest.fixture(scope="module")
def chains():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        import compile_scaling
    return compile_scaling


def lowered(text):
    """The module, and the count of Python calls that it took, which no other process can sway."""
    module = frontend.emit_module(frontend.Source("chain.kina", text)).module
    target, calls = find_processor("native", find_toolchain()), 0

    def count(*_):
        nonlocal calls
        calls += 1

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        lower(module, target)
    finally:
        sys.settrace(previous)
    return module, calls


@pytest.mark.parametrize("chain", ["update_slice", long_param("gradient")])
def test_the_passes_do_work_in_proportion(chains, chain):
    short, long = (lowered(chains.program(chain, lets))[1] for lets in (20, 80))
    assert long < 4.2 * short


def test_a_kernel_does_not_grow_with_the_program(chains):
    modules = (lowered(chains.program("reduction", lets))[0] for lets in (40, 80))
    short, long = (max(len(list(op.walk())) for op in module.ops) for module in modules)
    assert long <= short


def tree_of(leaves):
    fields = ", ".join(f"w{n}: tensor<F32, [8]>" for n in range(leaves))
    return f"let f = fn(p: {{{fields}}}) {{ tree_map(fn(w) {{ w * 2 }}, p) }} in"


def test_the_passes_do_work_in_proportion_to_the_leaves():
    few, many = (lowered(tree_of(leaves))[1] for leaves in (40, 160))
    assert many < 4.2 * few


def test_any_leaves_of_a_large_tree_may_share_memory():
    step = kina.compile_source(tree_of(40)).f
    for shift in 0, 1, 20, -1:
        tree = {f"w{n}": np.full(8, n, np.float32) for n in range(40)}
        out = {f"w{n}": tree[f"w{(n + shift) % 40}"] for n in range(40)}
        assert [leaf[0] for leaf in map(step(tree, out=out).get, out)] == list(range(0, 80, 2))
