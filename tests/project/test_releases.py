"""What a release stored still opens, and what was written against it still runs.

Each release is taken from the project's history, and runs in a process of its own.
"""

import os
import pickle
import sys
import tomllib

import numpy as np
import pytest
from kit import ROOT, command, f32, same

import kina

RELEASES = ["df6307a", "72951f2"]

SOURCE = """import nn in import random in
// Names that later releases give a meaning.
let (I8, map, print, sort, none) = (2, 3, 4, 5, 6) in
let f = fn(p: {w: tensor<F32, [4, 8]>, b: tensor<F32, [8]>}, x: tensor<F32, [3, 4]>) {
  let step = fn(p) { fn(c, row) { tanh(c + nn.linear(row, p.w, p.b)) } } in
  let loss = fn(p) { sum(fold(step(p), zeros(F32, [8]), x)) * (I8 + map + print + sort + none) } in
  handle loss(p) with reverseMode
} in
let g = fn(x: tensor<F32, [4]>) {
  nn.softmax(x = gather(table = x.broadcast([2, 4]), i = 1).cast(BF16)).cast(F32)
} in
let draw = fn(key: tensor<U32, [2]>) {
  (random.uniform(key, F32, [5]), random.categorical(key, zeros(F32, [9, 7])))
} in
let row = fn(x: tensor<F32, [3, 4]>, i: tensor<I32, []>) { x.gather(i) } in
"""
WEIGHTS = {"w": f32(np.arange(32).reshape(4, 8) / 40), "b": f32(np.arange(8) / -9)}
ROWS = f32(np.arange(12).reshape(3, 4) / 11)

CALLER = """#include "libp.h"
int main(void) {
  float x[4] = {0}, y[4];
  kina_memref_f32_1 a = kina_view_f32_1(x, 4), b = kina_view_f32_1(y, 4);
  return p_g(&a, &b) || y[3] != 0.25f;
}
"""
ADAPTER = """import sys
from pathlib import Path
sys.path += ["examples", "tests", "tests/examples"]
from llama import adapters, architecture
from llama_kit import LLAMA, publish

read = getattr(architecture, "read", architecture.Architecture)
base, folder = Path(sys.argv[1], "base"), Path(sys.argv[1], "adapter")
if sys.argv[2] == "save":
    publish(base, LLAMA)
    folder.mkdir()
    adapter = adapters.new(read(base), ["q", "down"], 2, 6, 0)
    adapter.tree["q"]["b"] += 0.5
    adapters.save(folder, adapter, "base")
else:
    adapter = adapters.load(folder, read(base))
for name, pair in adapter.tree.items():
    print(name, adapter.scale, {key: matrix.tolist() for key, matrix in pair.items()})
"""


def python(*arguments, code=ROOT, **options):
    """Runs with the Kina in `code`, and gives the output."""
    environment = os.environ | {"PYTHONPATH": str(code)}
    return command(sys.executable, *arguments, env=environment, cwd=code, **options).stdout


def tool(name, *arguments, code=ROOT, **options):
    scripts = tomllib.loads((code / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts[name].split(":")
    start = f"import sys, {module}; sys.exit({module}.{function}())"
    return python("-c", start, *arguments, code=code, **options)


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    command("git", "-C", ROOT, "archive", "-o", folder / "release.tar", request.param)
    command("tar", "-xf", "release.tar", cwd=folder)
    assert python("-c", "import kina; print(kina.__file__)", code=folder).startswith(str(folder))
    (folder / "p.kina").write_text(SOURCE)
    tool("kinac", "p.kina", "-o", "libp.so", code=folder)
    return folder


def test_a_built_library_and_its_source(old):
    then, now = kina.load(old / "libp.so"), kina.compile(old / "p.kina")
    assert list(now) == list(then)
    same(now.f(WEIGHTS, ROWS), then.f(WEIGHTS, ROWS), 1e-5, 1e-6)
    key = np.array([3, 4], np.uint32)
    same(now.draw(key), then.draw(key))
    for library in then, now:
        with pytest.raises(kina.RunError, match="out of range"):
            library.row(ROWS, 3)


def test_a_cache_that_a_release_filled(old):
    python("-c", "import kina; kina.compile('p.kina')", code=old)
    same(kina.compile(old / "p.kina").row(ROWS, 1), ROWS[1])


def test_dialect_text_and_pass_names(old):
    text = tool("kinac", "p.kina", "--emit", "kina", code=old)
    public = "kina-reverse-ad,kina-destructure,convert-kina-to-linalg"
    assert "linalg." in tool("kina-opt", "-p", public, input=text)

    listing = tool("kina-opt", "--help", code=old).split("passes:\n")[1]
    passes = [line.split()[0] for line in listing.splitlines() if line.strip()]
    pages = (page for page in (old / "docs").glob("*.md") if page.name != "architecture.md")
    manual = "".join(page.read_text("utf-8") for page in pages)
    shown = {name for name in passes if name in manual}
    assert len(shown) >= 3 and shown <= set(tool("kina-opt", "--help").split())

    (old / "p.mlir").write_text(text)
    same(kina.compile(old / "p.mlir").row(ROWS, 1), ROWS[1])


def test_a_saved_tree_and_the_public_names(old):
    save = "kina.save_tree('t', (np.arange(3), {'a': np.ones(1, 'f')}), {'k': 'v'})"
    names = python("-c", f"import kina, numpy as np; {save}; print(*kina.__all__)", code=old)
    tree, metadata = kina.load_tree(old / "t")
    same(tree, (np.arange(3), {"a": f32([1])}))
    assert metadata == {"k": "v"} and set(names.split()) <= set(kina.__all__)


def test_a_pickled_torch_function(old):
    torch = pytest.importorskip("torch")
    dump = "pickle.dump(kina.torch.function('p.kina', 'g'), open('g.pickle', 'wb'))"
    python("-c", f"import pickle, kina.torch; {dump}", code=old)
    same(pickle.loads((old / "g.pickle").read_bytes())(torch.zeros(4)).numpy(), f32([0.25] * 4))


def test_a_storylm_run(old):
    text, train = old / "text", "examples/storylm/train.py"
    text.write_text((old / "LICENSE").read_text())
    flags = ["--text", text, "--layers", "1", "--width", "16", "--heads", "2", "--steps", "12"]
    flags += ["--warmup", "3", "--out", old / "run"]
    then = python(train, *flags, code=old)
    sample = ["examples/storylm/sample.py", "--from", old / "run", "--prompt", "The", "--argmax"]
    assert python(*sample, "--tokens", "20") == python(*sample, "--tokens", "20", code=old)
    assert python(train, *flags, "--resume").split()[-1] == then.split()[-1]


@pytest.mark.parametrize("old", RELEASES[1:], indirect=True)
def test_a_lora_adapter(old):
    saved = python("-c", ADAPTER, old, "save", code=old)
    assert python("-c", ADAPTER, old, "load") == saved and "0.5, 0.5" in saved


def test_an_old_header_with_a_new_library(old):
    tool("kinac", old / "p.kina", "-o", old / "libnew.so")
    (old / "caller.c").write_text(CALLER)
    command("cc", "caller.c", old / "libnew.so", "-o", "caller", cwd=old)
    command(old / "caller")
