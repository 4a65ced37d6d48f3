"""`kina.torch.convert`. `scripts/check_torch_ops.py` has PyTorch's own samples of every op."""

import numpy as np
import pytest

import kina
from kina.frontend import Source
from kina.frontend.format import format_source
from kina.runtime.trees import Structure
from kina.tools import kina_import

torch = pytest.importorskip("torch")
convert = pytest.importorskip("kina.torch").convert
Tree = pytest.importorskip("kina.torch.weights").Tree
nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim


class Function(nn.Module):
    def __init__(self, f, **members):
        super().__init__()
        self.f = f
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.f(self, *inputs)


def converted(folder, model, *inputs, dynamic=None):
    convert(torch.export.export(model, inputs, dynamic_shapes=dynamic and (dynamic,)), folder)
    return (folder / "model.kina").read_text(), kina.load_tree(folder / "weights.safetensors")[0]


def evaluated(folder):
    return kina.compile(folder / "model.kina", trap_nan=True).forward


def assert_close(got, want, tolerance=1e-4):
    got, want = Structure(got), Structure(want)
    assert sorted(got.paths) == sorted(want.paths)
    leaves = dict(zip(got.paths, got.leaves, strict=True))
    for path, x in zip(want.paths, want.leaves, strict=True):
        x = x.detach().numpy() if isinstance(x, torch.Tensor) else x
        np.testing.assert_allclose(leaves[path], x, tolerance, tolerance, err_msg=path, strict=True)


def frozen(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


def in_place(x):
    y = x.clone()
    y[1:, ::2] *= 3
    y[y > 1] = 0
    return y


MEANINGS = {
    "rounding": lambda x, i: (i // 2 + i % 3) * 0.5 + (x[:3, 0].detach() // 0.3 + x[:3, 1] % -0.7),
    "positions": lambda x, i: x[i, i] + x[-1, 2:99].sum() + x[:, i].sum(0) + x[-99:3, -1],
    "written": lambda x, i: x.index_put((i,), x[:3], accumulate=True) + in_place(x),
    "first_maximum": lambda x, i: (x - x.detach() + x.round()).max(1).values,
    "pool": lambda x, i: F.max_pool2d((x - x.detach() + x.round())[None], 2, ceil_mode=True),
    "bounds": lambda x, i: F.relu6(x - x.detach() + x.round()) + x.clamp(0, 1),
    "padding_row": lambda x, i: F.embedding(i.abs(), x, padding_idx=4),
    "brackets": lambda x, i: -(x - x.t()) / (x.exp() * 2) - (x - 1),
    "all_positions": lambda x, i: (
        x[(r := torch.arange(5))[:, None], r] + x[r, r[:, None]] * x[r, r]
    ),
    "no_grad": lambda x, i: frozen(x),
    "causal": lambda x, i: F.scaled_dot_product_attention(x[:2], x, x, is_causal=True),
    "zero_norm": lambda x, i: (x - x.detach()).norm(dim=1) + x.var(0),
}


def test_the_meaning_is_that_of_pytorch(tmp_path):
    torch.manual_seed(0)
    xs = {name: torch.randn(5, 5, requires_grad=True) for name in MEANINGS}
    model = Function(lambda _, xs, i: {name: f(xs[name], i) for name, f in MEANINGS.items()})
    _, weights = converted(tmp_path, model, xs, i := torch.tensor([-3, 4, 2]))
    ys = model(xs, i)
    seeds = {name: torch.randn_like(y) for name, y in ys.items()}
    torch.autograd.backward([*ys.values()], [*seeds.values()])
    (path := tmp_path / "both.kina").write_text("""import "model.kina" as model in
    let both = fn(weights, xs, i, seeds) {
      handle (fn(xs) { model.forward(weights, xs, i) })(xs) with reverseMode(seeds)
    } in""")
    both, given = kina.jit(path).both, {name: x.detach() for name, x in xs.items()}
    assert_close(both(weights, given, i, seeds), (ys, {name: x.grad for name, x in xs.items()}))
    with pytest.raises(kina.RunError):
        both(weights, given, torch.tensor([0, 5, 0]), seeds)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.drop = nn.LayerNorm(8), nn.Linear(8, 24), nn.Dropout(0.5)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.drop(attended.transpose(1, 2).flatten(2))


def decoder(layers):
    embed, head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
    head.weight = embed.weight
    blocks = nn.Sequential(*(Block() for _ in range(layers)))
    return Function(
        lambda m, ids: m.head(m.blocks(m.embed(ids))), embed=embed, blocks=blocks, head=head
    )


def test_equal_layers_are_a_fold_at_any_size(tmp_path):
    model, ids = decoder(3).eval(), torch.randint(11, (2, 5))
    text, weights = converted(tmp_path, model, ids, dynamic=({0: Dim("b"), 1: Dim("t", max=9)},))
    assert (text.count("fold("), text.count("nn.attention("), text.count("nn.layer_norm(")) == (
        1,
        1,
        1,
    )
    assert format_source(Source("model.kina", text)) == text
    assert weights.keys() == {"parameters"} and weights["parameters"].keys() == {"embed", "blocks"}
    forward = kina.compile(tmp_path / "model.kina").forward
    for sizes in (1, 1), (3, 9):
        assert_close(forward(weights, ids := torch.randint(11, sizes)), model(ids))
    with pytest.raises(kina.ArgumentError, match="up to 9"):
        forward(weights, torch.randint(11, (1, 10)))


def test_each_dropout_has_numbers_of_its_own(tmp_path):
    def f(m, x):
        for layer in m.layers:
            x = F.dropout(layer(x), 0.5)
        return F.dropout(x, 0.5)

    model = Function(f, layers=nn.ModuleList(nn.PReLU() for _ in range(2)))
    text, weights = converted(tmp_path, model, x := torch.ones(4000))
    a, b = (evaluated(tmp_path)(weights, x, np.uint32([0, seed])) for seed in (1, 2))
    assert "fold(" in text and set(a) == {0, 8} and 0.1 < np.mean(a > 0) < 0.15 and (a != b).any()


def test_channels_stay_last_and_buffers_change(tmp_path):
    def layer(stride):
        return nn.Sequential(nn.Conv2d(4, 4, 3, stride, 1), nn.BatchNorm2d(4), nn.ReLU(True))

    def f(m, x):
        x = m.layers(x)
        return F.avg_pool2d(torch.cat([x, F.pad(x, (1, -1)) * x.mean((2, 3), True)], 1), 2).mean(
            (2, 3)
        )

    model = Function(f, layers=nn.Sequential(layer(1), layer(2), layer(1)))
    text, weights = converted(tmp_path, model, x := torch.randn(2, 4, 8, 8))
    assert text.count("transpose(") - text.count("weight.transpose(") == 1
    want = model(x), Tree("", dict(model.named_buffers())).values()
    assert_close(evaluated(tmp_path)(weights, x), want)


def test_names_stay_text(tmp_path):
    names = ['a") } in //\n', "a-b", "a_b", "let", "sum", "é", "1"]
    layers = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    strange = type("fn $ {\n", (Function,), {})(lambda m, x: x.sin().cos())
    model = Function(
        lambda m, x: {n: m.nn(f(x)) for n, f in m.fold.items()}, fold=layers, nn=strange
    )
    _, weights = converted(tmp_path, model, x := torch.randn(2))
    fields = ["a_____in____", "a_b_2", "a_b", "let_", "sum", "__", "_1"]
    assert_close(evaluated(tmp_path)(weights, x), dict(zip(fields, model(x).values(), strict=True)))
    pytest.importorskip("safetensors.torch").save_model(model, tmp_path / "own.safetensors")
    assert_close(weights["parameters"], kina.load_weights(tmp_path / "own.safetensors"), 0)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-12), ("bfloat16", 0.05), ("float16", 0.01)]
)
def test_other_floating_types(tmp_path, dtype, tolerance):
    torch.manual_seed(0)
    model = Function(lambda m, x: m.block(x) * 0.1, block=Block()).to(getattr(torch, dtype)).eval()
    _, weights = converted(tmp_path, model, x := torch.randn(1, 3, 8).to(getattr(torch, dtype)))
    got = evaluated(tmp_path)(weights, x.double().numpy().astype(dtype))
    assert got.dtype.name == dtype
    assert_close(got.astype(np.float64), model(x).double(), tolerance)


def test_a_branch_on_a_size_is_checked_after_saving(tmp_path, monkeypatch):
    model = Function(lambda _, x, y: x + y[1:] if x.shape[0] % 3 else -x)
    inputs = torch.ones(4), torch.ones(5)
    exported = torch.export.export(model, inputs, dynamic_shapes=(({0: Dim.DYNAMIC},) * 2,))
    torch.export.save(exported, tmp_path / "m.pt2")
    monkeypatch.setattr("sys.argv", ["kina-import", str(tmp_path / "m.pt2"), "-o", str(tmp_path)])
    assert kina_import.main() == 0
    forward = kina.compile(tmp_path / "model.kina").forward
    weights = kina.load_tree(tmp_path / "weights.safetensors")[0]
    assert forward(weights, torch.ones(7), torch.ones(8)).tolist() == [2] * 7
    with pytest.raises(kina.ArgumentError, match="assumed"):
        forward(weights, torch.ones(6), torch.ones(7))


@pytest.mark.parametrize("content", ["missing", "text", "state"])
def test_the_command_says_what_a_wrong_file_needs(tmp_path, monkeypatch, capsys, content):
    path = tmp_path / "m.pt2"
    if content == "text":
        path.write_text("no program")
    elif content == "state":
        torch.save({"w": torch.ones(1)}, path)
    monkeypatch.setattr("sys.argv", ["kina-import", str(path), "-o", str(tmp_path / "out")])
    assert kina_import.main() == 1 and not (tmp_path / "out").exists()
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and ("torch.export.export" in error or content == "missing")


def test_a_refusal_lists_every_op_with_its_module(tmp_path):
    first, second = Function(lambda _, x: x.erfinv().nonzero()), Function(lambda _, x: x.erfinv())
    model = Function(lambda m, x: (m.first(x), m.second(x.add_(1))), first=first, second=second)
    with pytest.raises(kina.KinaError) as error:
        converted(tmp_path / "out", model, torch.zeros(3))
    assert "aten.erfinv, in `first` (Function), `second` (Function)\n" in str(error.value)
    assert "aten.nonzero, in `first`" in str(error.value) and "in place" in str(error.value)
    assert not (tmp_path / "out").exists()
    with pytest.raises(kina.ArgumentError, match=r"torch\.export\.export"):
        convert(model, tmp_path)


def test_only_untouched_files_are_replaced(tmp_path):
    source, stored = tmp_path / "model.kina", tmp_path / "weights.safetensors"
    exported = torch.export.export(nn.Linear(2, 2), (torch.ones(2),))
    convert(exported, tmp_path)
    convert(exported, tmp_path)
    tree, metadata = kina.load_tree(stored)
    tree["parameters"]["bias"] += 1
    for path, change in [
        (source, lambda: source.write_text(source.read_text() + "// mine\n")),
        (source, lambda: source.write_bytes(b"\xff")),
        (stored, lambda: kina.save_tree(stored, tree, metadata)),
        (stored, lambda: stored.write_text("notes")),
    ]:
        original = path.read_bytes()
        change()
        before = source.read_bytes(), stored.read_bytes()
        with pytest.raises(kina.KinaError, match=path.name):
            convert(exported, tmp_path)
        assert (source.read_bytes(), stored.read_bytes()) == before
        path.write_bytes(original)
