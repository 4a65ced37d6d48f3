import copy
import pickle
import re
import runpy
import sys

import pytest
from kit import ROOT, command

import kina

torch = pytest.importorskip("torch")
function = pytest.importorskip("kina.torch").function

PROGRAM = """
let n = 2 in
type X = tensor<F64, [n]> in
let f = fn(p: {w: tensor<F64, [4, n]>, b: X}, ids: tensor<I64, [2]>, at: tensor<I32, []>) {
  let y = tanh(p.w.gather(ids).sum(0) * p.w.gather(at) + p.b) in
  (y, {best: argmax(y, 0), root: sqrt(p.b)})
} in
let square = fn(x: tensor<BF16, [2]>, out: tensor<BF16, []>) { x * x * out.broadcast([2]) } in
let weigh = fn<T, s>(x: tensor<T, s>, a: tensor<T, []>, p, axis = 0) {
  {y: sum(x * a.broadcast(s) * p.w * p.k, axis)}
} in
let noisy = custom_vjp(fn(x) { print("x", x) * 2 }, fn(x, y, ct) { print("ct", ct) * 3 }) in
let x = tensor<F64, [n]> in
sin(x) * x
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "program.kina"
    path.write_text(PROGRAM)
    return path


@pytest.fixture(scope="module")
def f(path):
    return function(path, "f", defines={"n": 3})


def reference(p, ids, at):
    y = torch.tanh(p["w"][ids].sum(0) * p["w"][at] + p["b"])
    return y, {"best": y.argmax().int(), "root": p["b"].sqrt()}


@pytest.fixture
def p():
    torch.manual_seed(0)
    w, b = torch.randn(4, 3, dtype=torch.float64), torch.rand(3, dtype=torch.float64) + 0.5
    return {"w": w.requires_grad_(), "b": b.requires_grad_()}


IDS = torch.tensor([3, 1])


def test_trees_integers_names_and_strides(f, p):
    p["w"] = p["w"].detach().T.contiguous().T
    y, extra = f(p, at=2, ids=IDS)
    torch.testing.assert_close((y, extra), reference(p, IDS, 2))
    assert y.requires_grad and not extra["best"].requires_grad


def test_gradcheck_and_second_derivatives(f, p, path):
    assert torch.autograd.gradcheck(
        lambda w, b: f({"w": w, "b": b}, IDS, 1)[0], (p["w"], p["b"]), check_batched_grad=False
    )
    main = function(path, "main", defines={"n": 3})
    assert torch.autograd.gradcheck(main, p["b"]) and torch.autograd.gradgradcheck(main, p["b"])


def test_an_unused_result_does_not_spoil_the_gradient(f, p):
    p["b"] = torch.zeros_like(p["b"], requires_grad=True)  # the derivative of `root` is infinite
    got, want = (torch.autograd.grad(g(p, IDS, 0)[0].sum(), [*p.values()]) for g in (f, reference))
    torch.testing.assert_close(got, want)


def test_compiled_code_gets_the_tensors_own_memory(f, p, monkeypatch):
    addresses, call = [], kina.Function.__call__

    def spy(self, p, ids, at, *, out):
        addresses.extend(array.ctypes.data for array in (p["w"], ids, out[0]))
        return call(self, p, ids, at, out=out)

    monkeypatch.setattr(kina.Function, "__call__", spy)
    y, _ = f(p, IDS, 0)
    assert addresses == [tensor.data_ptr() for tensor in (p["w"], IDS, y)]


def test_inside_torch_compile(f, p):
    def loss(g, p, at):
        y, extra = g({**p, "w": p["w"] * 2}, IDS, at)
        return (y * extra["root"]).sum()

    # This backend traces both passes as the default one does, and runs no C++ compiler.
    compiled = torch.compile(lambda p, at: loss(f, p, at), fullgraph=True, backend="aot_eager")
    for at in 1, 2, 3:
        got, want = compiled(p, at), loss(reference, p, at)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y, [*p.values()]) for y in (got, want)))


def test_a_pickle_of_format_1_loads_and_a_newer_one_is_refused(path):
    def stored(version):
        return f"ckina.torch\n_restore\n(I{version}\nV{path}\nVsquare\n(dtR.".encode()

    assert "square" in repr(pickle.loads(stored(1)))
    with pytest.raises(kina.LoadError, match="upgrade Kina"):
        pickle.loads(stored(2))


def test_bfloat16_copies_and_pickles(path):
    square = pickle.loads(pickle.dumps(copy.deepcopy(function(path, "square"))))
    x = torch.tensor([1.5, -2], dtype=torch.bfloat16, requires_grad=True)
    y = square(x, out=2.0)
    y.sum().backward()
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (torch.bfloat16, [4.5, 8], [6, -8])


def test_bad_arguments_are_named(f, p):
    for arguments, words in [
        ((p, IDS.int(), 0), "`ids` needs tensor<I64, [2]>, but got a tensor of torch.int32"),
        ((p, IDS[:1], 0), "with shape [1]"),
        ((p, IDS.to("meta"), 0), "on the CPU"),
        ((p, IDS.numpy(), 0), "not a torch.Tensor"),
        ((p, IDS, 0.5), "`at` needs tensor<I32, []>, but got the Python float"),
        ((p, IDS, 2**31), "`at` needs"),
        (({"w": p["w"]}, IDS, 0), "lacks 'b'"),
        ((p, IDS), "argument: 'at'"),
    ]:
        with pytest.raises(kina.ArgumentError, match=f"^f: .*{re.escape(words)}"):
            f(*arguments)
    with pytest.raises(kina.RunError, match="index out of range"):
        f(p, IDS, 4)


def test_a_parameter_dict_is_a_record(f, p):
    held = torch.nn.ParameterDict(p)
    f(held, IDS, 0)[0].sum().backward()
    want = torch.autograd.grad(f(p, IDS, 0)[0].sum(), p["w"])
    torch.testing.assert_close(held["w"].grad, want[0])


def test_forward_mode_is_refused(f, p):
    b = p["b"].detach()
    with pytest.raises(kina.ArgumentError, match="forward mode"):
        torch.func.jvp(lambda b: f({**p, "b": b}, IDS, 0)[0], (b,), (b,))


def test_a_tangent_that_cannot_be_seen_is_refused_too(path):
    main, x = function(path, "main", defines={"n": 3}), torch.ones(3, dtype=torch.float64)
    jvp, forward = torch.func.jvp, torch.autograd.forward_ad
    with pytest.raises(kina.ArgumentError, match="forward mode"):
        jvp(lambda a: jvp(lambda b: main(a) * b, (x,), (x,))[0], (x,), (x,))
    compiled = torch.compile(lambda x: main(x), backend="aot_eager")
    compiled(x)
    with pytest.raises(kina.ArgumentError, match="forward mode"), forward.dual_level():
        compiled(forward.make_dual(x, x))


def test_a_generic_function_is_built_for_its_arguments(path):
    weigh = pickle.loads(pickle.dumps(function(path, "weigh")))
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def model(x, a, k):
        return weigh(x, a, {"w": x, "k": k}, axis=-1)["y"]

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for size, k in (4, 3.0), (2, 0.5):
        for a in 0.5, 1.5, 2.5, 3.5:
            assert compiled(torch.ones(size), a, k).item() == size * a * k
    assert len(graphs) <= 3  # the first takes `a` for a constant
    x = torch.ones(2, requires_grad=True)
    model(x, 3, 0.5).backward()
    assert x.grad.tolist() == [3, 3]
    with pytest.raises(kina.ArgumentError, match=r"`a` .* out of range"):
        model(x, 1e300, 0.5)
    with pytest.raises(kina.ArgumentError, match="`x` holds an array"):
        model(x.detach().numpy(), 1, 0.5)


def test_inductor_trains_again_from_its_cache_with_a_changing_number(path, tmp_path):
    script = f"""if True:
        import torch, kina.torch
        square = kina.torch.function({str(path)!r}, "square")
        step = torch.compile(lambda x, a: square(x, a), fullgraph=True, dynamic=True)
        x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        for n in range(10):
            step(x, n + 0.5).sum().backward()
        hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
        print(x.grad.tolist(), hits)"""
    cache = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    runs = [command("python", "-c", script, env=cache).stdout for _ in range(2)]
    assert runs == ["[100.0, 100.0] 0\n", "[100.0, 100.0] 1\n"]


def test_a_custom_gradient_is_used_and_the_forward_pass_prints_once(path, capfd):
    x = torch.ones((), requires_grad=True)
    function(path, "noisy")(x).backward()
    printed = capfd.readouterr().err
    assert x.grad == 3 and printed == "x: tensor<F32, []> = 1\nct: tensor<F32, []> = 1\n"


def test_a_stale_gradient_is_refused(f, p, tmp_path):
    y, _ = f(p, IDS, 0)
    p["w"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

    (tmp_path / "a.kina").write_text("let x = tensor<F64, [3]> in x * x")
    y = function(tmp_path / "a.kina", "main")(p["b"])
    (tmp_path / "a.kina").write_text("let x = tensor<F64, [3]> in x + x")
    with pytest.raises(kina.CompileError, match="has changed"):
        y.sum().backward()


def test_the_example(monkeypatch, capsys):
    script = ROOT / "examples" / "torch_layer" / "train.py"
    monkeypatch.setattr(sys, "argv", ["train.py", "--rows=16", "--width=8", "--repeats=2"])
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    first, last = map(float, re.search(r"loss (\S+) to (\S+)", output).groups())
    assert last < first and "eager / Kina" in output


SIZED = """
let mix = fn<?b, ?t>(x: tensor<F64, [b, t, 2]>, w: tensor<F64, [2]>) {
  let y = sin(x * w.broadcast([b, t, 2])) in
  concat((y[:, 2:], y[:, ::2]), 1) / t
} in
let tail = fn<?t>(x: tensor<F64, [t]>) { x.windows(0, 3) } in
"""


def eager_mix(x, w):
    y = torch.sin(x * w)
    return torch.cat([y[:, 2:], y[:, ::2]], 1) / x.shape[1]


def check_mix(mix, b, t):
    x, w = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((b, t, 2), (2,)))
    got, want = mix(x, w), eager_mix(x, w)
    torch.testing.assert_close(got, want)
    gradients = (torch.autograd.grad(y.square().sum(), (x, w)) for y in (got, want))
    torch.testing.assert_close(*gradients)


def test_one_build_and_one_graph_serve_every_marked_size(tmp_path):
    (path := tmp_path / "m.kina").write_text(SIZED)
    mix, tail = function(path, "mix"), function(path, "tail")
    with pytest.raises(kina.ArgumentError, match=r"`t` is 1, which breaks .*m\.kina:6"):
        tail(torch.ones(1, dtype=torch.float64))
    check_mix(mix, 2, 5)
    path.write_text("any new build would now fail")
    for b, t in (1, 2), (3, 40):
        check_mix(mix, b, t)
    compiled = torch.compile(
        lambda x, w: mix(x, w), backend="aot_eager", fullgraph=True, dynamic=True
    )
    check_mix(compiled, 3, 9)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_mix(compiled, 5, 12)
