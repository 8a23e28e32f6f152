"""PyTorch's own samples of each op, through `api.from_torch`, against eager PyTorch.

    python benchmarks/op_info.py [--samples N] [OP ...]

Values and gradients of the NumPy interpreter and of the emitted PyTorch program are compared, in float32 and in both
16-bit types. Each sample runs with its own numbers, and again with kinks, saturation, and NaN and infinities put in.
A refusal is counted. A wrong number or an internal error is printed, and makes the exit status 1.
"""

import argparse
import logging
import math
import re
import runpy
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as infos
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from pir_opt import api

TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}
KINKS = [0.0, 0.0, 0.5, -0.5, 1.0, 1.0, -1.0, 2.0, 2.5, 3.0, -3.0, 6.0]
SATURATED = [1e-4, -1e-4, 10.0, -10.0, 21.0, -21.0, 100.0, -100.0]
# Sums of these would be all rounding, so only elementwise ops get them.
EXTREME = [1e-30, -1e-30, 6e4, -6e4, 1e30, -1e30]
VARIANTS = ("own", "zeros", "ones", "kinks", "saturated", "infinite", "nan")
# What is not compared, as patterns over "op variant result". PyTorch leaves all but the last to its kernels.
LEFT_OUT = {
    r"(topk|kthvalue|m?sort) \w+ (out1|\d@GRAD)|argsort \w+ out0": "the order of equal elements",
    r"(bucketize|searchsorted) (?!own)": "the place among bounds that are not sorted",
    r"(nn.functional.)?grid_sample\w* (infinite|nan) ": "a place that is not finite, at which PyTorch may crash",
    r"copysign nan ": "the sign of a NaN",
    r"nn.functional.(conv_transpose|scaled_dot|interpolate.bilinear)\w* (infinite|nan) ": "products with 0",
    r"nn.functional.multi\w*_margin_loss (?!own|saturated)": "the hinge, which torch.export itself turns into a clamp",
}


class Refused(Exception):
    """Only the importer may refuse. What it takes has to run."""


def name_of(info):
    return ".".join(filter(None, (info.name, info.variant_test_name)))


def is_elementwise(info):
    return isinstance(info, infos.UnaryUfuncInfo | infos.BinaryUfuncInfo)


class Sample:
    """One call of an op, and what eager PyTorch gives for each variant of its tensors."""

    def __init__(self, info, dtype, index, given):
        self.info, self.dtype = info, dtype
        self.key = f"{name_of(info).replace('.', '_')}_{str(dtype).removeprefix('torch.')}_{index}"
        self.leaves, self.tree = tree_flatten(((given.input, *given.args), given.kwargs))
        self.own = {f"{self.key}_{i}": x for i, x in enumerate(self.leaves) if torch.is_tensor(x)}
        self.trained = [name for name, x in self.own.items() if x.requires_grad and x.is_floating_point()]
        self.own = {name: x.detach().contiguous() for name, x in self.own.items()}
        state = torch.get_rng_state()
        self.results = self.eager(self.own)
        self.is_random = not torch.equal(state, torch.get_rng_state())
        shown = [list(x.shape) if torch.is_tensor(x) else x for x in self.leaves]
        self.label = f"{name_of(info)} {dtype} {tree_unflatten(shown, self.tree)}"

    def __call__(self, tensors):
        leaves = [tensors.get(f"{self.key}_{i}", x) for i, x in enumerate(self.leaves)]
        args, kwargs = tree_unflatten(leaves, self.tree)
        # Without the wrapper that makes random ops repeat.
        with patch.object(infos, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)):
            outputs = filter(torch.is_tensor, tree_leaves(self.info.op(*args, **kwargs)))
        return {f"{self.key}_out{i}": y for i, y in enumerate(outputs)}

    def eager(self, tensors):
        tensors = {name: x.clone().requires_grad_(name in self.trained) for name, x in tensors.items()}
        outputs = self(tensors)
        if live := [y for y in outputs.values() if y.requires_grad]:
            torch.autograd.backward(live, [seed_for(y).to(y.dtype) for y in live])
        gradients = {f"{name}@GRAD": tensors[name].grad for name in self.trained if tensors[name].grad is not None}
        return outputs | gradients

    def is_left_out(self, variant, result=""):
        return re.match("|".join(LEFT_OUT), f"{name_of(self.info)} {variant} {result}")

    def varied(self, variant):
        """The tensors, PyTorch's results, and its results in float64. None if PyTorch rejects such numbers."""
        if self.is_left_out(variant):
            return None
        random = np.random.default_rng(list(self.key.encode()))
        tensors = {name: varied(x, variant, is_elementwise(self.info), random) for name, x in self.own.items()}
        try:
            results = self.eager(tensors)
        except Exception:
            return None
        try:
            exact = self.eager({name: x.double() if x.is_floating_point() else x for name, x in tensors.items()})
        except Exception:
            exact = results
        return tensors, results, exact


def seed_for(y):
    """The gradient that reaches an output. Every float type holds it exactly."""
    return (torch.arange(y.numel()) * 5 % 7 / 4 - 0.625).view(y.shape)


def varied(x, variant, is_elementwise, random):
    if variant == "own" or not x.is_floating_point():
        return x
    values, share = {
        "zeros": ([0.0], 1),
        "ones": ([1.0], 1),
        "kinks": (KINKS, 1),
        "saturated": (SATURATED + EXTREME * is_elementwise, 1),
        "infinite": ([math.inf, -math.inf], 0.4 if is_elementwise else 0.1),
        "nan": ([math.nan], 0.4 if is_elementwise else 0.1),
    }[variant]
    largest = torch.finfo(x.dtype).max
    drawn = torch.tensor(random.choice([v for v in values if not largest < abs(v) < math.inf], x.shape)).to(x.dtype)
    return torch.where(torch.tensor(random.random(x.shape) < share), drawn, x)


class Calls(torch.nn.Module):
    """Many samples in one module, since each export is slow."""

    def __init__(self, samples):
        super().__init__()
        # The total depends on a weight even if all other gradients are 0.
        self.samples, self.anchor = samples, torch.nn.Parameter(torch.zeros(()))
        for sample in samples:
            for name, x in sample.own.items():
                if name in sample.trained:
                    self.register_parameter(name, torch.nn.Parameter(x.clone()))
        self.live = [name for sample in samples for name, y in sample.results.items() if y.requires_grad]

    def forward(self, seeds, **tensors):
        tensors |= dict(self.named_parameters())
        outputs = {name: y for sample in self.samples for name, y in sample(tensors).items()}
        if self.live:
            joined = torch.cat([outputs[name].reshape(-1).float() for name in self.live])
            outputs["total"] = (joined * seeds).sum() + self.anchor
        return outputs


def as_array(x):
    x = x.detach().clone()
    return x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def as_tensor(array):
    is_brain = array.dtype == ml_dtypes.bfloat16
    return torch.tensor(array.astype(np.float32)).bfloat16() if is_brain else torch.tensor(array)


def back_ends(module):
    """For each back end, a function from weights and feeds to outputs."""
    with tempfile.TemporaryDirectory() as folder:
        api.export_torch(api.lower(module), Path(folder, "out"))
        program = runpy.run_path(f"{folder}/out/program.py")["Program"]()

    def in_torch(*given):
        weights, feeds = ({name: as_tensor(array) for name, array in part.items()} for part in given)
        program.load(weights)
        return {name: as_array(y) for name, y in program.step(feeds).items()}

    return {"numpy": lambda weights, feeds: api.run(module, weights, feeds).outputs, "torch": in_torch}


def imported(samples):
    """The program with its gradients, and a function from the samples' tensors to its weights and feeds."""
    model = Calls(samples)
    results = {name: y for sample in samples for name, y in sample.results.items()}
    seeds = torch.cat([torch.zeros(0), *(seed_for(results[name]).flatten() for name in model.live)])
    inputs = {name: x for sample in samples for name, x in sample.own.items() if name not in sample.trained}
    try:
        module, held = api.from_torch(model, {"seeds": seeds, **inputs})
    except api.PirError as error:
        raise Refused(" ".join(error.message.split())) from None
    module = api.transform(module, api.Backward(loss="total")) if model.live else module
    read = {op.attr("name") for op in api.ops(module) if op.name == "pd_op.data"} - held.keys()

    def arguments(tensors):
        tensors = tensors | {"seeds": seeds}
        weights = {name: as_array(tensors[name]) if name in tensors else array for name, array in held.items()}
        return weights, {name: as_array(tensors[name])[None] for name in read}

    return module, arguments


def wrong_places(sample, ours, theirs, exact, is_sum):
    """An element is right if it is PyTorch's, or what PyTorch gives in float64, or lies between the two."""
    if not theirs.is_floating_point():
        return (ours != as_array(theirs)) & (ours != as_array(exact))
    tolerance = max(TOLERANCES[sample.dtype], TOLERANCES.get(theirs.dtype, 0))
    ours, theirs, exact = (x.astype(np.float64) for x in (ours, as_array(theirs), as_array(exact.to(theirs.dtype))))
    # What cancels in a sum leaves the rounding of its terms, and their order decides between infinity and NaN.
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if is_sum else 0.1
    is_close = (np.isclose(ours, want, tolerance, tolerance * scale, equal_nan=True) for want in (theirs, exact))
    is_between = (np.minimum(theirs, exact) < ours) & (ours < np.maximum(theirs, exact))
    is_lost = is_sum & ((np.isnan(ours) & np.isinf(theirs)) | (np.isinf(ours) & np.isnan(theirs)))
    return ~(np.logical_or(*is_close) | is_between | is_lost)


def differences(sample, variant, outputs, given, results, exact):
    """A gradient counts where the value is finite, and where PyTorch has one to give."""
    values = [y for name, y in results.items() if not name.endswith("@GRAD")]
    for name, theirs in results.items():
        is_gradient, short = name.endswith("@GRAD"), name.rpartition("_")[2]
        ours = outputs[name][0] if name in outputs or not is_gradient else as_array(torch.zeros_like(theirs))
        if (ours.shape, ours.dtype) != (theirs.shape, as_array(theirs).dtype):
            yield f"{short} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        elif not sample.is_random and not sample.is_left_out(variant, short):
            is_sum = not is_elementwise(sample.info) or theirs.shape != values[0].shape
            is_wrong = wrong_places(sample, ours, theirs, exact.get(name, theirs), is_sum)
            if is_gradient:
                is_finite = all(y.isfinite().all() for y in values) if is_sum else values[0].isfinite()
                is_wrong &= (is_finite & ~theirs.isnan()).numpy()
            if is_wrong.any():
                place = tuple(np.argwhere(is_wrong)[0].tolist())
                at = [f"{x[place].item():.6g}" for x in given.values() if x.shape == theirs.shape]
                yield f"{short}{list(place)} is {float(ours[place]):.6g}, not {theirs[place].item():.6g}, at {at}"


def compare(samples):
    """A line for each sample that differs."""
    module, arguments = imported(samples)
    found, runs = {}, back_ends(module)
    for variant in VARIANTS:
        cases = {sample: case for sample in samples if (case := sample.varied(variant))}
        tensors = {name: x for s in samples for name, x in (cases[s][0] if s in cases else s.own).items()}
        for back_end, run in runs.items():
            outputs = run(*arguments(tensors))
            for sample, case in cases.items():
                for text in differences(sample, variant, outputs, *case):
                    found.setdefault(sample, []).append(f"{variant}, {back_end}: {text}")
    return found


def samples_of(info, limit):
    """At most `limit` for each type, spread evenly. The types take turns, so that together they cover more."""
    samples = []
    for turn, dtype in enumerate(dtype for dtype in TOLERANCES if info.supports_dtype(dtype, "cpu")):
        torch.manual_seed(0)
        trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        given = list(enumerate(info.sample_inputs("cpu", dtype, requires_grad=trains)))
        step = math.ceil(len(given) / limit) or 1
        for index, one in given[turn % step :: step]:
            try:
                sample = Sample(info, dtype, index, one)
            except Exception:
                continue
            tensors = [*sample.own.values(), *sample.results.values()]
            if sample.results and all(x.layout == torch.strided and not x.is_complex() for x in tensors):
                samples.append(sample)
    return samples


def sweep(info, limit):
    """Counts the samples that hold, are refused and are wrong."""
    counts = Counter()

    def attempt(samples):
        try:
            found = compare(samples)
        except Exception as error:
            if len(samples) > 1:
                return False
            is_refusal = isinstance(error, Refused)
            counts["refused" if is_refusal else "wrong"] += 1
            print(f"{'refused' if is_refusal else 'WRONG'} {samples[0].label}: {error!r}")
            return True
        counts.update(hold=len(samples) - len(found), wrong=len(found))
        for sample, lines in found.items():
            print(f"WRONG {sample.label}: " + " | ".join(lines))
        return True

    def bisect(samples):
        if samples and not attempt(samples):
            bisect(samples[: len(samples) // 2])
            bisect(samples[len(samples) // 2 :])

    samples = samples_of(info, limit)
    if samples and not attempt(samples):
        probes = list(dict.fromkeys([samples[0], samples[len(samples) // 2], samples[-1]]))
        for probe in probes:
            attempt([probe])
        # An op whose probes are all refused is not one that we import.
        if counts["refused"] < len(probes):
            bisect([sample for sample in samples if sample not in probes])
    return +counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", help="names in PyTorch's op_db (default: all)")
    parser.add_argument("--samples", type=int, default=4, help="at most this many for each op and type")
    options, total, taken = parser.parse_args(), Counter(), 0
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # The results of `empty` are whatever the memory held.
    chosen = [i for i in infos.op_db if (not options.ops or name_of(i) in options.ops) and "empty" not in i.name]
    for info in chosen:
        counts = sweep(info, options.samples)
        print(name_of(info), dict(counts), flush=True)
        if counts["hold"] or counts["wrong"]:
            total, taken = total + counts, taken + 1
    print(f"{taken} of {len(chosen)} ops import; of their samples {dict(total)}")
    raise SystemExit(bool(total["wrong"]))


if __name__ == "__main__":
    main()
