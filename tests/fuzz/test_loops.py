"""An iteration costs what it touches, as counted from the plan."""

from functools import cache

import numpy as np
import pytest
from kit import command, f32, i32, normal, run, same

import kina
from fuzz import loops
from kina import frontend
from kina.backend.toolchain import find_toolchain
from kina.codegen.steps import WHOLE_CARRY
from kina.compiler.pipeline import lower
from kina.targets.cpu.processors import find_processor

SEEDS, HEIGHT = range(24), 4096
SOURCE = f"let height = {HEIGHT} in\n" + "\n".join(loops.program(f"f{n}", n) for n in SEEDS)


@cache
def plans():
    module = frontend.emit_module(frontend.Source("loops.kina", SOURCE)).module
    bodies = lower(module, find_processor("native", find_toolchain()), stop_at_linalg=True)
    return {body.export: body.steps for body in bodies}


@cache
def libraries():
    return kina.compile_source(SOURCE), kina.compile_source(SOURCE, trap_nan=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_iteration_moves_the_whole_table(seed):
    repeated = [step for step in plans()[f"f{seed}"] if step.iterations > 1]
    assert repeated
    heavy = [str(step) for step in repeated if step.traffic >= HEIGHT]
    assert not heavy, loops.program("f", seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_updates_in_place_give_what_the_evaluator_does(seed, checked_build):
    indices = np.random.default_rng(seed).integers(0, 5, (2, loops.ITERATIONS), np.int32)
    rows = normal(loops.ITERATIONS, 1, loops.WIDTH)
    arguments = normal(HEIGHT, loops.WIDTH), *indices, rows
    compiled, evaluated = (library[f"f{seed}"](*arguments) for library in libraries())
    same(compiled, evaluated, 1e-12, 1e-12)


def test_an_inner_loops_carry_is_read_after_that_loop():
    inner = "fold(fn(c, i) { c.scatter_add(i, t) }, b, is)[0]"
    arguments = {"b": f32(np.arange(256) + 10), "is": i32([0, 1, 2])}
    assert run(f"fold(fn(t, _) {{ {inner} }}, ones(F32, []), is)", **arguments) == 31


def test_a_carry_is_read_before_it_gets_its_next_value():
    updated = "let n = b.update_slice(0, i, ones(F32, [1])) in ((n, sum(b)), n[0] + c * 2)"
    body = f"let (_, ys) = scan(fn((b, c), i) {{ {updated} }}, (b, zeros(F32, [])), is) in ys"
    same(run(body, **{"b": np.full(256, 2, np.float32), "is": i32([0, 1])}), f32([1, 1025]))


def test_the_report_flags_a_copy_of_a_carry_that_must_remain():
    source = """let f = fn(a: tensor<F32, [999]>, b: tensor<F32, [999]>) {
      fold(fn((a, b), _) { (b, a) }, (a, b), iota(I32, [5], 0))
    } in"""
    assert f"999 copy {WHOLE_CARRY}" in command("kinac", "-e", source, "--report").stdout
