"""`kina.torch` with CUDA tensors. PyTorch's are fake here, so no value is computed."""

import uuid

import pytest

import kina
from gpu.emulator import emulating

torch = pytest.importorskip("torch")
kina_torch = pytest.importorskip("kina.torch")
FakeTensorMode = pytest.importorskip("torch._subclasses.fake_tensor").FakeTensorMode

SOURCE = """
let typed = fn(x: tensor<F32, [3]>, y: tensor<F32, [3]>, a: tensor<F32, []>) {
  (x * y * a.broadcast([3]), sum(x).to(@host))
} in
let generic = fn(x, y, a: tensor<F32, []>) { typed(x, y, a) } in
"""


@pytest.mark.parametrize("name", ["typed", "generic"])
def test_cuda_tensors_select_a_build_for_the_gpu(name, tmp_path):
    (path := tmp_path / "f.kina").write_text(f"{SOURCE} // {uuid.uuid4()}")  # never cached
    with emulating(), FakeTensorMode():
        f, x = kina_torch.function(path, name), torch.empty(3, device="cuda")
        product, total = f(x, x, 2.0)
        assert (product.device.type, product.shape, total.device.type) == ("cuda", (3,), "cpu")
        with pytest.raises(kina.KinaError, match=r"on cpu; .* on the GPU|@host"):
            f(x, torch.empty(3), 2.0)


def test_pytorch_keeps_the_operator_out_of_its_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.kina.call.default.tags
