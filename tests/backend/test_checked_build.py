"""The checked build sees each kind of fault that is planted in the compiler's plan."""

import numpy as np
import pytest
from kit import normal, run, same, signature

import kina
from kina.codegen.host_calls import Frame, Place
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.dialects import plan
from kina.runtime.native import NativeLibrary
from kina.transforms.plan.memory import arena

BODY = "let y = x.matmul(w) in let z = y.matmul(w) in (y + z.matmul(w)) * 2"


@pytest.fixture
def arguments(checked_build):
    return {"x": normal(37, 21).round(), "w": normal(21, 21).round()}


def built(arguments):
    """Past the cache, which knows nothing of planted faults."""
    source = f"let f = fn({signature(arguments)}) {{ {BODY} }} in"
    with compiling(Request(source, {})) as compilation:
        binary = compilation.build("shared", "export").binary
    return kina.Library(NativeLibrary(binary, "checked", None), "checked").f


def test_a_sound_program_gives_its_result_also_in_place(arguments):
    f, (x, w) = built(arguments), arguments.values()
    want = (x @ w + x @ w @ w @ w) * 2
    same(f(x, w), want)
    same(f(x, w, out=x), want)


@pytest.mark.parametrize("elements", [-1, 1])
@pytest.mark.parametrize("buffer", ["buffer at the arena's offset", "leaf"])
def test_an_access_one_element_outside_a_buffer(arguments, monkeypatch, buffer, elements):
    def misplaced(frame, view):
        slot, offset = place(frame, view)
        is_chosen = isinstance(view.buffer.owner, plan.AllocOp) != (buffer == "leaf")
        return Place(slot, offset + 8 * elements * is_chosen)

    place = Frame._static_place
    monkeypatch.setattr(Frame, "_static_place", misplaced)
    with pytest.raises(kina.RunError, match=f"stray access: byte .* of the {buffer}"):
        built(arguments)(*arguments.values())


def test_live_buffers_that_share_bytes_of_the_arena_give_nan(arguments, monkeypatch):
    monkeypatch.setattr(arena._Arena, "take", lambda *_: 0)
    assert np.isnan(built(arguments)(*arguments.values())).all()


def test_a_buffer_in_a_loop_outlives_the_run_time_offsets_before_it(checked_build):
    step = "fn(u, i) { u.update_slice(0, i, sin(u[:1])).update_slice(0, i + 1, cos(u[1:2])) }"
    step = f"fn(u, i) {{ if i < 2 then ({step})(u, i) else u.update_slice(0, i, cos(u[:1])) }}"
    u = normal(64, 32)
    want = u.copy()
    want[2] = np.cos(want[0])
    want[:2] = np.sin(want[0]), np.cos(want[1])
    want[3] = np.cos(want[0])
    same(run(f"fold({step}, u, at)", u=u, at=np.int32([2, 0, 3])), want, 1e-14)
