"""`torch.compile(backend="kina")`. `scripts/check_torch_ddp.py` trains in several processes."""

import copy

import pytest

torch = pytest.importorskip("torch")
subgraphs = pytest.importorskip("kina.torch.subgraphs")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("error:Kina")


@pytest.fixture
def sources(monkeypatch):
    found, build = [], subgraphs.compile_source

    def record(code, **options):
        found.append(code)
        return build(code, **options)

    monkeypatch.setattr(subgraphs, "compile_source", record)
    return found


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        self.features, self.head = nn.Sequential(*layers), nn.Linear(4, 5)

    def forward(self, x):
        x = self.features(x).flatten(2).transpose(1, 2).contiguous()[:, None]
        return self.head(F.scaled_dot_product_attention(x, x, x).mean((1, 2)))


def test_it_trains_at_any_size_with_one_build_of_each_pass(sources):
    eager = Model()
    for run in eager, torch.compile(ours := copy.deepcopy(eager), backend="kina", fullgraph=True):
        torch.manual_seed(0)
        optimiser = torch.optim.SGD(run.parameters(), 0.1)
        for rows in 7, 2, 9:
            torch._dynamo.mark_dynamic(x := torch.randn(rows, 3, 6, 6), 0)
            optimiser.zero_grad()
            F.cross_entropy(run(x), torch.randint(5, (rows,))).backward()
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    forward, backward = sources
    assert "nn.conv2d" in forward and "nn.linear" not in backward and "max_pool" not in backward


def test_what_has_no_rule_stays_with_pytorch_and_views_stay_views(sources):
    def f(x, state):
        state += 1
        y = (x.sin() / 2).erfinv().cos().bfloat16()
        return y, y.t(), x[1], F.dropout(x, 0.5)

    x, state = torch.randn(30, 40).t(), torch.zeros(())
    compiled = torch.compile(f, backend="kina")
    with pytest.warns(match=r"PyTorch: aten\.erfinv$") as warned:
        torch.manual_seed(0)
        got = compiled(x, state)
    want = f(x, torch.zeros(()))
    assert len(warned) == 1 and "cos(" in sources[1] and state == 1
    torch.testing.assert_close(got[:3], want[:3], check_stride=True)
    assert got[0].data_ptr() == got[1].data_ptr() and got[2].data_ptr() == x[1].data_ptr()
    assert (
        not torch.equal(compiled(x, state)[3], got[3]) and 0.4 < (got[3] == 0).float().mean() < 0.6
    )
    torch.manual_seed(0)
    assert torch.equal(compiled(x, state)[3], got[3])
