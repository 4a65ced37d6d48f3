"""A library whose parameter has every kind of name and nesting, and the fuzzer of its loader."""

import ml_dtypes
import numpy as np
from kit import ROOT, command, f32, i32
from safetensors.numpy import save_file

import kina
from kina.backend.native import C_FILES, INCLUDES
from kina.compiler.loader import LOADER_OBJECTS
from kina.signature import C_DEFINES
from kina.tools.kinac import main

C = ROOT / "tests/interfaces/c"
TENSORS = {
    **{f"layers.{i}.w": f32([[i, 1, 2], [3, 4, -i]]) for i in range(11)},
    **{f"layers.{i}.mlp.{j}.b": i32([i, j]) for i in range(11) for j in (0, 2)},
    **{f"grid.{i}.{j}": np.array(2 * i + j, ml_dtypes.bfloat16) for i in (0, 1) for j in (0, 1)},
    **{f"pairs.{i}.0": f32([i, 5]) for i in (0, 1)},
    **{f"pairs.{i}.1": i32([i, 6]) for i in (0, 1)},
    **{f"stacks.0.{j}": f32([j, 7]) for j in (0, 1)},
    **{f"stacks.1.{j}": i32([j, 8]) for j in (0, 1)},
    **{
        name: np.uint8([n]) for n, name in enumerate(["a_b", "a-b", "a-b-2", "aéb", "a😀b", "type"])
    },
    "empty": f32([]),
    "flags": np.array([True, False]),
}
METADATA = {"note": 'é😀\0\x7f"\\\n/', "": ""}


def build(folder):
    """Writes `libmodel.so`, and the same weights as the files `plain` and `tree`."""
    save_file(TENSORS, folder / "plain", METADATA)
    kina.save_tree(folder / "tree", kina.load_weights(folder / "plain"), METADATA)
    (folder / "m.kina").write_text("let f = fn<?n>(p, x: tensor<F32, [n]>) { (p, x) } in")
    words = [folder / "m.kina", f"--like=p={folder / 'plain'}", "-o", folder / "libmodel.so"]
    assert main(list(map(str, words))) == 0


def fuzz(folder, seed, count):
    """Counts what loaded, what did not fit and what was damaged. A fault leaves `mutant`."""
    sources = [C_FILES[f"{each.source}.c"] for each in LOADER_OBJECTS]
    flags = [*(f"-D{name}={value}" for name, value in C_DEFINES.items()), *LOADER_OBJECTS[0].flags]
    checks = "-O0", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    command("cc", *checks, "-I.", "-c", C / "fuzz_loader.c", cwd=folder)
    inputs = *sources, "fuzz_loader.o", "./libmodel.so"
    command("cc", *flags, *checks, *INCLUDES, *inputs, "-o", "fuzz", cwd=folder)
    return command("./fuzz", seed, count, "mutant", "plain", "tree", cwd=folder).stdout
