"""Small helpers for cases that use only Kina's public interface."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import kina

NAMES = {
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "int8": "I8",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
    "uint32": "U32",
    "bool": "Bool",
}
ROOT = Path(__file__).parents[1]
VALGRIND = ["valgrind", "-q", "--error-exitcode=1", "--leak-check=full", "--fair-sched=yes"]
inf, nan = np.inf, np.nan


def f32(x):
    return np.array(x, np.float32)


def f64(x):
    return np.array(x, np.float64)


def i32(x):
    return np.array(x, np.int32)


def normal(*shape, dtype=np.float64):
    """Values that depend on the shape and on how many were drawn before in this test."""
    return np.array(normal.rng.standard_normal(shape), dtype)


def type_of(v):
    if isinstance(v, dict):
        return "{" + ", ".join(f"{k}: {type_of(x)}" for k, x in v.items()) + "}"
    if isinstance(v, tuple):
        return "(" + ", ".join(map(type_of, v)) + ")"
    return f"tensor<{NAMES[v.dtype.name]}, {list(v.shape)}, @host>"


def signature(args):
    return ", ".join(f"{k}: {type_of(v)}" for k, v in args.items())


def build(body, before="", **args):
    return kina.compile_source(f"{before}\nlet test = fn({signature(args)}) {{ {body} }} in").test


def run(body, before="", **args):
    return build(body, before, **args)(*args.values())


def same(got, want, rtol=0.0, atol=0.0):
    """Equal in structure, dtype and shape, and in value to the tolerance."""
    if isinstance(want, tuple | dict):
        assert type(got) is type(want) and len(got) == len(want)
        for k in want if isinstance(want, dict) else range(len(want)):
            same(got[k], want[k], rtol, atol)
        return
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if rtol or atol:
        np.testing.assert_allclose(got, want, rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)


def close(got, want):
    same(got, want, 1e-9, 1e-11)


def derivative(f, args, name, h=1e-6):
    """Central differences of sum(f(**args)) in the argument `name`."""
    x, g = args[name], np.zeros_like(args[name])
    for i in np.ndindex(x.shape):
        up, down = x.copy(), x.copy()
        up[i] += h
        down[i] -= h
        g[i] = (np.sum(f(**{**args, name: up})) - np.sum(f(**{**args, name: down}))) / (2 * h)
    return g


def value_and_gradients(body, reference, before="", **args):
    """The body equals the reference, and the gradients of a weighted sum match differences."""
    want = np.asarray(reference(**args))
    weight, names = normal(*want.shape), ", ".join(args)
    weighted = f"fn({signature(args)}) {{ ({body}) * weight }}"
    program = f"let weighted = {weighted} in handle weighted({names}) with reverseMode"
    y, *gradients = run(program, before, **args, weight=weight)
    close(y, want * weight)
    floating = [k for k, v in args.items() if v.dtype.kind == "f"]
    for name, got in zip(floating, gradients, strict=True):
        same(got, derivative(lambda **a: reference(**a) * weight, args, name), 1e-5, 1e-6)


def rejected(source, line, *words):
    with pytest.raises(kina.CompileError) as caught:
        kina.compile_source(source)
    message = str(caught.value)
    assert re.search(rf":{line}:\d+", message) and "error" in message, message
    assert all(word in message for word in words), message


def needs(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def command(*words, cwd=None, input=None, env=None, check=True):
    """Runs a program, with this Python's commands first on the path and `env` added."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    result = subprocess.run(
        [str(word) for word in words],
        cwd=cwd,
        input=input,
        env={**os.environ, "PATH": path, **{k: str(v) for k, v in (env or {}).items()}},
        text=True,
        capture_output=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_main(main, capsys, words, status):
    """Runs a command in this process. Gives its output, or its errors if it should fail."""
    try:
        got = main([str(word) for word in words])
    except SystemExit as stop:
        got = stop.code
    printed = capsys.readouterr()
    assert got == status, printed.err
    return printed.err if status else printed.out
