"""The backend's results share memory only with those that are gone."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
result_memory = pytest.importorskip("kina.torch.result_memory")

F32, COUNT = np.dtype(np.float32), 1 << 16


def test_a_block_is_used_again_once_its_last_view_is_dropped():
    memory = result_memory.ResultMemory()
    view = torch.from_numpy(memory.empty([2, COUNT], F32).T)[:, 0].detach()
    address, other = view.data_ptr(), memory.empty([2, COUNT], F32)
    assert other.ctypes.data != address
    del view
    assert memory.empty([COUNT, 2], F32).ctypes.data == address


def test_changing_sizes_do_not_pile_up():
    memory = result_memory.ResultMemory()
    for rows in [*range(1, 20), *range(20, 0, -1)]:
        result = memory.empty([rows, COUNT], F32)
        held = result.nbytes + sum(block.size for block in memory._spare)
        assert held <= 20 * COUNT * F32.itemsize
        del result
