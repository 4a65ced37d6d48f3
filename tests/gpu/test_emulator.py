"""The emulator's power to find a wrong tile kernel."""

import numpy as np
import pytest
from kit import same

from gpu.emulator import Program, checked_call
from gpu.ptx.faults import Fault, Unsupported
from gpu.ptx.kernel import Kernel
from gpu.ptx.memory import Region
from kina.targets.cuda.tile import memory, rows
from kina.targets.cuda.tile.builder import TileBuilder


def negate_in_place(size):
    program = Program(f"let f = fn(x: tensor<F32, [{size}]>) {{ -x }} in")
    x = np.ones(size, np.float32)
    return checked_call(program.library.f, program.binary, [x], x)


def test_a_missing_mask_is_caught(monkeypatch):
    monkeypatch.setattr(rows, "positions", lambda *a: memory.positions(*a)._replace(mask=None))
    with pytest.raises(AssertionError, match="out of bounds"):
        negate_in_place(300)


def test_two_blocks_that_write_one_address_are_caught(monkeypatch):
    emit = rows.Rows.emit
    monkeypatch.setattr(rows.Rows, "emit", lambda self, b, m, _: emit(self, b, m, b.constant(0)))
    with pytest.raises(AssertionError, match="a race between blocks"):
        negate_in_place(4096)


def test_taking_out_the_barrier_before_a_store_is_caught(monkeypatch):
    """Each warp loads a copy of so few elements, and the first one stores."""
    same(negate_in_place(8), np.full(8, -1, np.float32))
    monkeypatch.setattr(TileBuilder, "barrier", lambda _: None)
    with pytest.raises(AssertionError, match="a race between warps, in a write after a read"):
        negate_in_place(8)


def run(body, blocks=1):
    """Two warps, with the thread's number in %r0 and the address of its own word in %rd0."""
    ptx = f""".visible .entry kernel(.param .u64 .ptr .global .align 1 words) .reqntid 64 {{
        .reg .pred %p<2>; .reg .b32 %r<4>; .reg .b64 %rd<2>;
        mov.u32 %r0, %tid.x; ld.param.b64 %rd1, [words]; mad.wide.u32 %rd0, %r0, 4, %rd1;
        {body} ret; }}"""
    words = np.zeros(64, np.int32)
    Kernel(ptx).launch([Region(words.ctypes.data, words.nbytes)], blocks, shared_bytes=256)
    return words


REVERSE = """
    mov.b32 %r1, global_smem; mad.lo.s32 %r2, %r0, 4, %r1; st.shared.b32 [%r2], %r0;
    bar.sync 0;
    mad.lo.s32 %r2, %r0, -4, %r1; ld.shared.b32 %r3, [%r2+252]; st.global.b32 [%rd0], %r3;"""
HALF_LEAVE = "setp.lt.u32 %p0, %r0, 32; @%p0 bra $other;"


def test_threads_that_part_meet_again_at_a_barrier():
    body = f"{HALF_LEAVE} $back: {REVERSE} ret; $other: bra $back;"
    same(run(body), np.arange(64, dtype=np.int32)[::-1])


@pytest.mark.parametrize(
    "body, complaint",
    [
        (REVERSE.replace("bar.sync 0;", ""), "race between warps, in a read after a write"),
        (REVERSE + "st.shared.b32 [%r2+252], 7; st.shared.b32 [%r1], 8;", "race between warps"),
        (REVERSE.replace("+252", "+256"), "out of bounds of shared memory"),
        ("ld.global.b32 %r1, [%rd0+4];", "out of bounds"),
        ("ld.global.v2.b32 {%r1, %r2}, [%rd1+4];", "misaligned"),
        ("setp.lt.u32 %p0, %r0, 2; @%p0 st.global.b32 [%rd1], %r0;", "race between threads"),
        (f"{HALF_LEAVE} bar.sync 0; ret; $other: bar.sync 0;", "different barriers"),
        ("mul.f32 %r1, %r0, %r0;", "free to fuse"),
    ],
)
def test_a_fault_is_named(body, complaint):
    with pytest.raises(Fault, match=complaint):
        run(body)


@pytest.mark.parametrize("body", ["add.rz.f32 %r1, %r0, %r0;", "mov.u32 %r1, %clock;", "trap;"])
def test_what_it_does_not_know_is_refused(body):
    with pytest.raises(Unsupported):
        run(body)
