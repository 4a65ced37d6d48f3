"""Convolutions and pools against PyTorch, and that no gradient stores the patches."""

import random

import pytest
from kit import close, normal, signature
from ops.oracles import compiled, interpreted

from kina.backend.toolchain import find_toolchain
from kina.compiler.pipeline import lower
from kina.frontend import Source, emit_module
from kina.targets.cpu.processors import find_processor
from kina.transforms.ad import ReverseADPass
from kina.transforms.convolution import TransposeConvolutionsPass
from kina.transforms.simplify import SimplifyPass

torch = pytest.importorskip("torch")
F = torch.nn.functional


def rewritten(text):
    return interpreted(text, (ReverseADPass, SimplifyPass, TransposeConvolutionsPass))


def by_torch(function, *arrays):
    """The result, the seed and the gradients, for channels last."""
    x, *others = tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    weights = [w.permute(3, 2, 0, 1).clone(memory_format=torch.contiguous_format) for w in others]
    y = function(x.permute(0, 3, 1, 2), *weights).permute(0, 2, 3, 1)
    seed = normal(*y.shape)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(seed))
    return y.detach().numpy(), seed, [gradient.numpy() for gradient in gradients]


def check(engine, cases):
    """Each case is the body of a function of `x` and perhaps `w`, its peer, and its arguments."""
    exports, calls = ["import nn in"], []
    for number, (body, function, args) in enumerate(cases):
        y, seed, gradients = by_torch(function, *args.values())
        names = ", ".join(args)
        exports.append(
            f"""let f{number} = fn({signature(args | {"t": seed})}) {{
              handle (fn({names}) {{ {body} }})({names}) with reverseMode(t) }} in"""
        )
        calls.append(([*args.values(), seed], (y, *gradients)))
    call = engine("\n".join(exports))
    for number, (leaves, wanted) in enumerate(calls):
        close(tuple(call(f"f{number}", *leaves)), wanted)


def convolution(x, w, **options):
    written = "".join(f", {name} = {value}" for name, value in options.items())
    args = {"x": normal(*x), "w": normal(*w)}
    return f"nn.conv2d(x, w{written})", lambda x, w: F.conv2d(x, w, **options), args


def random_convolution(rng, channels=1):
    def pair(*choices):
        return [rng.choice(choices), rng.choice(choices)]

    size, dilation, padding = pair(1, 2, 3, 3, 5), pair(1, 1, 2, 3), pair(0, 1, 2)
    extents = [(n - 1) * d + 1 + rng.randint(0, 9) for n, d in zip(size, dilation, strict=True)]
    groups = rng.choice([1, 3])
    each, out = channels * rng.choice([1, 2, 5]), channels * rng.choice([1, 2])
    options = {"stride": pair(1, 1, 2, 3, 4), "padding": padding, "dilation": dilation}
    shapes = (rng.choice([1, 2]), *extents, groups * each), (*size, each, groups * out)
    return convolution(*shapes, groups=groups, **options)


@pytest.mark.parametrize("channels", [1, 40], ids=["a large image", "a large filter"])
def test_random_convolutions_and_their_rewritten_gradients(channels):
    rng = random.Random(0)
    check(rewritten, [random_convolution(rng, channels) for _ in range(40)])


USUAL = [
    ((2, 9, 8, 20), (3, 3, 20, 35), {"padding": 1}),
    ((2, 9, 8, 6), (3, 3, 6, 4), {"stride": 2, "padding": 1}),
    ((2, 4, 3, 70), (3, 3, 70, 66), {"padding": 1}),
    ((1, 5, 4, 70), (3, 3, 70, 66), {"stride": 2, "padding": 1}),
    ((1, 8, 8, 6), (1, 1, 6, 4), {"stride": 2}),
    ((2, 7, 9, 6), (2, 3, 3, 4), {"groups": 2, "dilation": (1, 2)}),
    ((2, 7, 9, 10), (2, 3, 5, 4), {"groups": 2, "dilation": (1, 2)}),
    ((2, 8, 8, 20), (3, 3, 4, 20), {"groups": 5, "stride": 2, "padding": 1}),
    ((2, 8, 8, 19), (3, 3, 1, 19), {"groups": 19, "padding": 1}),
    ((2, 8, 8, 3), (3, 3, 1, 6), {"groups": 3, "stride": 2, "padding": 1}),
]


def pool(name, peer, *options):
    body = f"nn.{name}(x, {', '.join(map(str, options))})"
    return body, lambda x: peer(x, *options), {"x": normal(2, 7, 8, 19)}


@pytest.mark.parametrize("engine", [interpreted, compiled])
def test_usual_convolutions_and_pools(engine):
    pools = [
        pool("max_pool", F.max_pool2d, 3, 2, 1),
        pool("max_pool", F.max_pool2d, [2, 3]),
        pool("avg_pool", F.avg_pool2d, 3, [1, 2], 1),
        pool("avg_pool", F.avg_pool2d, 2),
    ]
    check(engine, [*(convolution(x, w, **options) for x, w, options in USUAL), *pools])


@pytest.mark.parametrize(
    "dtype, stride, groups, images",
    [
        ("F32", 1, 1, 5),
        ("BF16", 2, 1, 5),
        ("F32", 1, 4, 5),
        ("BF16", 1, 32, 5),
        ("F32", 1, 8, 11),  # the input and its gradient are each repeated four times
    ],
)
def test_no_gradient_stores_the_patches(dtype, stride, groups, images):
    program = f"""import nn in
      let x = tensor<{dtype}, [8, 64, 64, 32]> in
      let w = tensor<{dtype}, [7, 7, 32 / {groups}, 32]> in
      let f = fn(x, w) {{ tanh(nn.conv2d(x, w, {stride}, 3, groups = {groups})) }} in
      handle f(x, w) with reverseMode"""
    module = emit_module(Source("test.kina", program)).module
    (body,) = lower(module, find_processor("native", find_toolchain()), stop_at_linalg=True)
    image = 8 * 64 * 64 * 32 * 4
    assert image / 4 < body.arena_bytes < images * image  # the patches are 49, or 12 at stride 2
