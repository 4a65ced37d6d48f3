"""Runs PyTorch's own samples of its ops through the converter, and compares values and gradients.

    python scripts/check_torch_ops.py [NAME...] [--all] [--samples N] [--compiled]

Without names, it takes the OpInfo records that reach Core ATen's ops. Samples are the modules of an
exported program, many at a time. They run on the reference evaluator, unless `--compiled`.
It needs the package expecttest, and fails if a sample is wrong.
"""

import argparse
import collections
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import kina
import kina.torch
from kina.compiler.cached import new_request
from kina.compiler.stages import compiling
from kina.torch import program
from kina.torch.modules import KINA_DTYPES, as_numpy
from kina.torch.preparation import decompositions

LAYERS = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d
avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d elu
embedding embedding_bag gelu grid_sample group_norm hardtanh instance_norm interpolate layer_norm
leaky_relu linear max_pool1d max_pool2d max_pool3d pad pdist relu rms_norm
scaled_dot_product_attention silu"""
OTHERS = """__getitem__ all cdist clamp_max clamp_min contiguous cumprod diagonal_scatter erfc
fft.irfft fft.rfft floor_divide lgamma linalg.vector_norm log_softmax matmul native_batch_norm roll
softmax to unfold var_mean view_as"""
BACKWARD = """adaptive_avg_pool2d avg_pool2d batch_norm conv2d conv_transpose2d embedding group_norm
interpolate layer_norm max_pool2d pad"""
"""The graph of PyTorch's own backward pass is a sample too, as it is for `torch.compile`."""
BATCH = 48
RANDOM = (
    "rand|normal$|uniform|bernoulli|dropout|multinomial|rrelu|fractional|exponential"
    "|cauchy|geometric"
)
GRADIENTS = """import "model.kina" as model in
let both = fn(weights: model.Weights, xs: {inputs}, seeds: {outputs}) {{
  handle (fn(xs) {{ model.forward(weights, xs) }})(xs) with reverseMode(seeds)
}} in"""


def core_ops():
    names = (
        n.removeprefix("aten::") for n in torch._C._dispatch_get_all_op_names() if "aten::" in n
    )
    parts = (name.partition(".") for name in names)
    ops = (
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts
    )
    return {op._opname for op in ops if torch.Tag.core in op.tags}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **kwargs or {})


class Case(torch.nn.Module):
    """A function of flat tensors, with PyTorch's results and gradients."""

    def __init__(self, function, tensors, label, has_gradients):
        super().__init__()
        self.function, self.label = (function,), label
        self.tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
        with Recorder() as self.recorder:
            self.results = self(*(x.clone() for x in self.tensors))
        self.seeds = [
            torch.randn_like(y) if y.requires_grad else y * 0 if y.dtype != torch.bool else y
            for y in self.results
        ]
        self.seeds = [
            seed.nan_to_num(0).detach() if seed.is_floating_point() else seed for seed in self.seeds
        ]
        self.gradients = {}
        pairs = [(y, s) for y, s in zip(self.results, self.seeds, strict=True) if y.requires_grad]
        wanted = {i: x for i, x in enumerate(self.tensors) if x.requires_grad}
        if has_gradients and pairs and wanted:
            ys, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(ys, [*wanted.values()], seeds, materialize_grads=True)
            self.gradients = dict(zip(wanted, (g.to_dense() for g in found), strict=True))

    def forward(self, *tensors):
        results = pytree.tree_leaves(self.function[0](*(x.clone() for x in tensors)))
        return [y for y in results if isinstance(y, torch.Tensor)]


class Batch(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = torch.nn.ModuleList(cases)

    def forward(self, xs):
        ys = {"all": xs["all"], "again": xs["all"] * 1}  # so that the trees are never empty
        for c, case in enumerate(self.cases):
            results = case(*(xs[f"c{c}_{i}"] for i in range(len(case.tensors))))
            ys |= {f"c{c}_{i}": y for i, y in enumerate(results)}
        return ys


def cases_of(info, dtype, limit):
    has_gradients = dtype.is_floating_point and info.supports_autograd
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    chosen = np.random.default_rng(0).permutation(len(samples))[:limit]
    for count, number in enumerate(chosen):
        sample = samples[number]
        sample.kwargs.pop("dropout_p", None)
        leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def function(*tensors, leaves=leaves, spec=spec, places=places):
            given = dict(zip(places, tensors, strict=True))
            x, args, kwargs = spec.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
            y = info.op(x, *args, **kwargs)
            # Which of equal elements these choose is not defined.
            return y[0] if info.name == "topk" and not dtype.is_floating_point else y

        label = f"{info.full_name} {dtype} #{number}: {sample.summary()}"
        try:
            yield (case := Case(function, [leaves[i] for i in places], label, has_gradients))
        except (RuntimeError, NotImplementedError):
            continue  # PyTorch itself cannot run it
        is_layer = info.name.removeprefix("nn.functional.") in BACKWARD.split()
        if is_layer and case.gradients and count < limit / 2:
            yield from backward_case(case)


def backward_case(case):
    def gradients(*tensors):
        xs = [x.requires_grad_(i in case.gradients) for i, x in enumerate(tensors[:-1])]
        return torch.autograd.grad(
            case(*xs)[0], [xs[i] for i in case.gradients], tensors[-1], allow_unused=True
        )

    tensors = [*(x.detach().clone() for x in case.tensors), case.seeds[0]]
    graph = make_fx(gradients)(*tensors)
    yield Case(graph, [x.detach() for x in tensors], f"backward of {case.label}", False)


def run(folder, xs, seeds, compiled):
    def types(tensors):
        fields = (
            f"{key}: tensor<{KINA_DTYPES[x.dtype]}, {list(x.shape)}>" for key, x in tensors.items()
        )
        return f"{{{', '.join(fields)}}}"

    weights = kina.load_tree(folder / "weights.safetensors")[0]
    source = folder / "both.kina"
    source.write_text(GRADIENTS.format(inputs=types(xs), outputs=types(seeds)))
    arguments = weights, *(pytree.tree_map(as_numpy, tree) for tree in (xs, seeds))
    if compiled:
        return kina.compile(source).both(*arguments)
    with compiling(new_request(source, None, None)) as compilation:
        return compilation.evaluated().both(*arguments)


def agrees(got, want):
    want = want.detach()
    if got.shape != want.shape or got.dtype != as_numpy(want).dtype:
        return False
    if not want.is_floating_point():
        return np.array_equal(got, want.numpy())
    tolerance, want = max(300 * torch.finfo(want.dtype).eps, 1e-9), want.double().numpy()
    tolerance = min(tolerance, 0.03)
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    return np.allclose(got.astype(np.float64), want, tolerance, tolerance * scale, equal_nan=True)


class Tally:
    def __init__(self, compiled):
        self.compiled, self.counts = compiled, collections.Counter()
        self.passed, self.refused = set(), collections.Counter()
        self.decomposed = decompositions(torch.export.default_decompositions())

    def note(self, outcome, case, detail=""):
        self.counts[outcome] += 1
        if outcome == "wrong":
            print(f"WRONG {case.label}\n  {detail}", flush=True)

    def check(self, cases):
        """A batch that fails as a whole is checked by halves."""
        xs = {
            f"c{c}_{i}": x.detach()
            for c, case in enumerate(cases)
            for i, x in enumerate(case.tensors)
        }
        xs["all"], outcome = torch.zeros(1), "not exported by PyTorch"
        try:
            exported = torch.export.export(Batch(cases), (xs,))
            functional, outcome = program.functional(exported), "wrong"
            with tempfile.TemporaryDirectory() as folder:
                with mock.patch.object(program, "functional", return_value=functional):
                    kina.torch.convert(exported, folder)
                seeds = {
                    f"c{c}_{i}": s for c, case in enumerate(cases) for i, s in enumerate(case.seeds)
                }
                seeds |= {"all": xs["all"], "again": xs["all"]}
                ys, gradients = run(Path(folder), xs, seeds, self.compiled)
        except Exception as error:
            refusals = (
                re.findall(r"^  (.*), in (.*)", str(error), re.MULTILINE)
                if type(error) is kina.KinaError
                else []
            )
            named = {
                int(c): what
                for what, places in refusals
                for c in re.findall(r"`cases\.(\d+)", places)
            }
            if refusals and len(cases) == 1:
                named = {0: refusals[0][0]}
            self.refused.update(named.values())
            self.counts["refused"] += len(named)
            rest = [case for c, case in enumerate(cases) if c not in named]
            if not named and len(cases) == 1:
                return self.note(outcome, cases[0], f"{type(error).__name__}: {str(error)[:600]}")
            for part in [rest] if named else [rest[: len(rest) // 2], rest[len(rest) // 2 :]]:
                if part:
                    self.check(part)
            return None
        for c, case in enumerate(cases):
            pairs = [(f"result {i}", ys[f"c{c}_{i}"], y) for i, y in enumerate(case.results)]
            pairs += [
                (f"gradient {i}", gradients[f"c{c}_{i}"], g) for i, g in case.gradients.items()
            ]
            faults = [
                f"{what}: {got.ravel()[:6]} for {want.flatten()[:6]}"
                for what, got, want in pairs
                if not agrees(got, want)
            ]
            self.note("wrong" if faults else "passed", case, "; ".join(faults))
            if not faults:
                self.passed |= {op._opname for op in case.recorder.ops if op in self.decomposed}
                self.passed |= ops_in(exported, c) | ops_in(functional, c)
        return None


def ops_in(exported, case):
    def is_its(node):
        return any(
            path == f"cases.{case}" for path, _ in node.meta.get("nn_module_stack", {}).values()
        )

    return {getattr(node.target, "_opname", "") for node in exported.graph.nodes if is_its(node)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--all", action="store_true", help="every record that PyTorch has")
    parser.add_argument("--samples", type=int, default=1000, help="at most this many of a record")
    parser.add_argument("--dtypes", default="float32,int64,bool")
    parser.add_argument("--compiled", action="store_true")
    arguments, core = parser.parse_args(), core_ops()
    names = {*core, *OTHERS.split(), *(f"nn.functional.{name}" for name in LAYERS.split())}
    tally, cases = Tally(arguments.compiled), []
    warnings.simplefilter("ignore")
    for info in op_db:
        is_chosen = info.name in (arguments.names or names) or arguments.all
        # Random numbers and uninitialised memory cannot be compared.
        if not is_chosen or info.has_nondeterministic_output or re.search(RANDOM, info.name):
            continue
        torch.manual_seed(0)
        for position, name in enumerate(arguments.dtypes.split(",")):
            if (dtype := getattr(torch, name)) in info.supported_dtypes("cpu"):
                cases += cases_of(
                    info, dtype, arguments.samples if not position else -(-arguments.samples // 4)
                )
        while len(cases) >= BATCH:
            tally.check(cases[:BATCH])
            del cases[:BATCH]
            print(f"up to {info.full_name}: {dict(tally.counts)}", file=sys.stderr)
    tally.check(cases)
    for what, count in sorted(tally.refused.items()):
        print(f"refused {count:4} of {what}")
    print(dict(tally.counts))
    left = sorted(core - tally.passed)
    print(f"{len(core) - len(left)} of {len(core)} core ops passed. The others: {' '.join(left)}")
    return 1 if tally.counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
