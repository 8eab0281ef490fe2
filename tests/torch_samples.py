"""Runs the samples of torch's own op_db, module_db and optim_db through amppass, beside eager.

Each must match or be refused with a CaptureError. It is too slow for CI, and needs `expecttest`.
"""

import argparse
import collections
import copy
import fnmatch
import functools
import itertools
import warnings

import torch
from support import eager
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import amppass

# Their results are memory that has not been written.
UNDEFINED = ("*empty*", "resize_*")


def with_gradients(result, sources):
    dense = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.requires_grad]
    parts = [(x.to_dense().abs() if x.is_complex() else x.to_dense()).sum() for x in dense]
    sources = [x for x in tree_leaves(sources) if torch.is_tensor(x) and x.requires_grad]
    grads = parts and sources and torch.autograd.grad(sum(parts), sources, allow_unused=True)
    return tree_map_only(torch.Tensor, torch.Tensor.detach, result), grads


def call_op(function, *args, **kwargs):
    return with_gradients(function(*args, **kwargs), (args, kwargs))


def op_samples(op):
    dtypes = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str, default=None)
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in op.sample_inputs("cpu", dtype, requires_grad=trains) if dtype else ():

        def run(wrap, sample=sample):
            args, kwargs = tree_map_only(
                torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs)
            )
            return wrap(functools.partial(call_op, op.op))(*args, **kwargs)

        yield run


def fresh(tensor):
    copied = copy.deepcopy(tensor.detach()) if tensor.layout == torch.strided else tensor.detach()
    return copied.requires_grad_(tensor.requires_grad)


def module_samples(info):
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}
    for sample in filter(lambda each: each.forward_input, info.module_inputs_func(info, **options)):

        def run(wrap, sample=sample):
            made, given = copy.copy(sample.constructor_input), sample.forward_input
            module = info.module_cls(*copy.deepcopy(made.args), **copy.deepcopy(made.kwargs))
            args, kwargs = tree_map_only(torch.Tensor, fresh, (given.args, given.kwargs))
            if info.is_lazy:
                module(*args, **kwargs)

            def step(*args, **kwargs):
                return with_gradients(module(*args, **kwargs), (args, [*module.parameters()]))

            return wrap(step)(*args, **kwargs), dict(module.named_buffers())

        yield run


def optimizer_samples(info):
    for sample in info.optim_inputs_func(device="cpu"):

        def run(wrap, sample=sample):
            table = torch.nn.Embedding(5, 3, sparse=info.only_supports_sparse_grads)
            optimizer = info.optim_cls(table.parameters(), **copy.deepcopy(sample.kwargs))

            def closure():
                optimizer.zero_grad()
                loss = table(torch.tensor([0, 2, 2])).sin().sum()
                loss.backward()
                return loss.detach()

            step = wrap(lambda: optimizer.step(closure))
            return [step() for _ in range(4)], table.weight.detach()

        yield run


def outcome(run):
    def seeded(wrap):
        torch.manual_seed(0)
        results = run(wrap)
        return tree_map(lambda x: x.to_dense() if torch.is_tensor(x) else x, tree_leaves(results))

    try:
        want = seeded(lambda function: function)
    except Exception:
        return "fails in eager", ""
    try:
        got = seeded(lambda function: eager(function, skip_nonfinite=False))
    except amppass.CaptureError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        return "crashed", repr(error)
    try:
        for ours, theirs in zip(got, want, strict=True):
            if torch.is_tensor(theirs) or isinstance(theirs, (float, complex)):
                is_byte = getattr(theirs, "itemsize", 0) == 1
                limits = {} if is_byte else {"rtol": 1e-3, "atol": 1e-4}
                torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)
            else:
                assert ours == theirs, (ours, theirs)
    except (AssertionError, TypeError, ValueError) as error:
        return "wrong", str(error)
    return "matches", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'op/linalg.*'")
    parser.add_argument("--samples", type=int, help="at most so many of each entry")
    args, totals = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore")
    # The runs are seeded from outside, since a step may not seed.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    op_db = common_methods_invocations.op_db
    ops = (op for op in op_db if not any(fnmatch.fnmatch(op.name, each) for each in UNDEFINED))
    entries = [
        *((f"op/{op.full_name}", op_samples(op)) for op in ops),
        *((f"module/{each.name}", module_samples(each)) for each in module_db),
        *((f"optimizer/{each.name}", optimizer_samples(each)) for each in optim_db),
    ]
    for name, samples in entries:
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns):
            outcomes = [outcome(run) for run in itertools.islice(samples, args.samples)]
            totals.update(kind for kind, _ in outcomes)
            for kind, detail in dict(outcomes).items():
                if detail:
                    print(f"{name}: {kind}: {' '.join(detail.split()):.200}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in totals.most_common()))
    raise SystemExit(bool(totals["wrong"] or totals["crashed"]))


if __name__ == "__main__":
    main()
