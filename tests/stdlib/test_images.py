"""Transposed and 1-D convolutions, group norms and resizing, against PyTorch."""

from functools import partial

import numpy as np
import pytest
from kit import close, normal, rejected, run, same, signature
from ops.oracles import compiled, interpreted

torch = pytest.importorskip("torch")
F = torch.nn.functional


def check(engine, cases):
    """Each case is a function of `x` and perhaps more, its peer, and the arguments' shapes."""
    exports, calls = ["import nn in"], []
    for number, (body, peer, *shapes) in enumerate(cases):
        args = dict(zip("xwb", (normal(*shape) for shape in shapes), strict=False))
        x, *others = tensors = [torch.tensor(array, requires_grad=True) for array in args.values()]
        weights = [w.permute(-1, -2, *range(w.ndim - 2)) if w.ndim > 1 else w for w in others]
        y = peer(x.movedim(-1, 1).contiguous(), *(w.contiguous() for w in weights)).movedim(1, -1)
        seed, names = normal(*y.shape), ", ".join(args)
        exports.append(
            f"""let f{number} = fn({signature(args | {"t": seed})}) {{
              handle (fn({names}) {{ nn.{body} }})({names}) with reverseMode(t) }} in"""
        )
        wanted = [y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(seed))]
        calls.append(([*args.values(), seed], tuple(each.numpy() for each in wanted)))
    call = engine("\n".join(exports))
    for number, (leaves, wanted) in enumerate(calls):
        close(tuple(call(f"f{number}", *leaves)), wanted)


def case(name, *shapes, **options):
    written = "".join(f", {key} = {value}" for key, value in options.items())
    return f"{name}(x, w{written})", partial(getattr(F, name), **options), *shapes


def test_convolutions_and_norms():
    def group_norm(x, w, b):
        return F.group_norm(x, 2, w, b)

    transposed = partial(case, "conv_transpose2d", (2, 3, 4, 4))
    check(
        compiled,
        [
            case("conv1d", (2, 9, 4), (3, 2, 6), stride=2, padding=2, dilation=2, groups=2),
            transposed((3, 2, 5, 4), stride=[2, 3], padding=[1, 0], output_padding=[1, 2]),
            transposed((2, 2, 3, 4), padding=[0, 2], output_padding=1, dilation=2, groups=2),
            transposed((3, 3, 1, 4), stride=2, groups=4),
            ("group_norm(x, 2, w, b)", group_norm, (2, 3, 2, 6), (6,), (6,)),
            ("group_norm(x, 2, w, b)", group_norm, (3, 8), (8,), (8,)),
        ],
    )


def resized(shape, size, mode, peer_mode=None, scale=None, **flags):
    written = "".join(f", {name} = true" for name in flags) + f", scale = {scale or 'none'}"
    target = {"scale_factor": scale} if scale else {"size": size}
    peer = partial(F.interpolate, mode=peer_mode or mode, **target, **flags)
    return f'resize(x, {size}, "{mode}"{written})', peer, shape


def test_resize():
    image, blends = (1, 6, 7, 2), ("bilinear", "bicubic")
    options = [{}, {"align_corners": True}, {"antialias": True}]
    sizes = [[14, 3], [2, 10], [4, 7]]
    cases = [resized(image, s, mode, **each) for s in sizes for mode in blends for each in options]
    cases += [resized(image, s, mode) for s in sizes for mode in ("nearest", "nearest-exact")]
    cases += [resized(image, [15, 4], mode, scale=[2.6, 0.7]) for mode in (*blends, "nearest")]
    cases += [resized(image, [1, 1], "bilinear", align_corners=True)]
    check(interpreted, cases)
    line, volume = (2, 5, 3), (1, 2, 3, 4, 2)
    ranks = resized(line, 8, "bilinear", "linear"), resized(volume, 3, "bilinear", "trilinear")
    check(compiled, [*ranks, cases[5], cases[18]])


def test_exact_gelu_keeps_its_negative_tail():
    x = np.float32([-13, -10, -6])
    want = x * torch.special.erfc(torch.tensor(-x).double() / 2**0.5).numpy() / 2
    same(run("nn.gelu(x, exact = true)", "import nn in", x=x), np.float32(want), 3e-5)


@pytest.mark.parametrize(
    "call, words",
    [
        ('resize(x, 2, "area")', "`mode` is"),
        ("resize(x, [2])", "a size for each axis"),
        ("resize(x, 2, align_corners = true)", "modes that blend"),
        ("conv_transpose2d(x, x, output_padding = 1)", "less than the stride"),
        ("group_norm(x, 3, x[0, 0, 0], x[0, 0, 0])", "`groups` divides"),
    ],
)
def test_a_wrong_option_is_named(call, words):
    rejected(f"import nn in let x = tensor<F32, [2, 3, 3, 4]> in nn.{call}", 1, words)
