"""Does what `triton.autotune` and `triton.heuristics` do before a launch, as a part of the step.

Their functions and the grid's may read the step's sizes and variables, so capture must follow them.
Only the timing of the configurations is left for the graph.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from amppass.capture.base import refuse

AS_A_CUSTOM_OP = "Wrap the launch in torch.library.custom_op, or use the plain PyTorch form."


@dataclasses.dataclass
class Call:
    """A launch of a bare `triton.JITFunction`."""

    kernel: Any
    # By name, with the defaults and the options for Triton's compiler.
    arguments: dict[str, Any]
    # For each configuration: what it adds to those, and its grid.
    choices: list[dict[str, Any]]
    grids: list[tuple[Any, ...]]
    tuned_for: tuple[str, ...]


def unwrap(
    kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any], reach: Callable[[Any], Any]
) -> Call:
    """`reach` has capture guard what a function holds, and returns the function to call."""
    runtime = sys.modules["triton.runtime"]
    if len(args) > len(kernel.arg_names):
        raise TypeError(f"the kernel takes {len(kernel.arg_names)} arguments, not {len(args)}")
    named, kwargs = dict(zip(kernel.arg_names, args, strict=False)), dict(kwargs)
    tuner, choices = None, [dict[str, Any]()]
    while not isinstance(kernel, runtime.JITFunction):
        if type(kernel).run is runtime.Heuristics.run:
            for name, function in kernel.values.items():
                for choice in choices:
                    (choice if tuner else kwargs)[name] = reach(function)(named | kwargs | choice)
        elif isinstance(kernel, runtime.Autotuner) and not tuner:
            tuner, choices = kernel, _configurations(kernel, named, kwargs, reach)
        elif type(kernel).__name__ == "InterpretedFunction":
            refuse(
                "The step launches a kernel in Triton's interpreter, which hides what it writes.",
                "Unset TRITON_INTERPRET.",
            )
        else:
            refuse(
                f"The step launches a Triton kernel through a {type(kernel).__name__} that amppass "
                "cannot follow. It knows triton.heuristics and one triton.autotune.",
                AS_A_CUSTOM_OP,
            )
        kernel = kernel.fn
    arguments = _bound(kernel, named, kwargs, choices)
    grids = [grid(arguments | choice) if callable(grid) else grid for choice in choices]
    grids = [(*each, 1, 1)[:3] for each in grids]
    return Call(kernel, arguments, choices, grids, tuple(tuner.keys) if tuner else ())


def _configurations(
    tuner: Any, named: dict[str, Any], kwargs: dict[str, Any], reach: Callable[[Any], Any]
) -> list[dict[str, Any]]:
    configs = tuner.configs
    if len(configs) > 1 and (tuner.early_config_prune or tuner.perf_model):
        twin = copy.copy(tuner)
        twin.nargs = named
        for name in ("early_config_prune", "perf_model"):
            setattr(twin, name, getattr(tuner, name) and reach(getattr(tuner, name)))
        configs = twin.prune_configs(kwargs)
    if any(config.pre_hook for config in configs):
        refuse(
            "The step launches a Triton kernel whose triton.Config has a pre_hook.",
            "Do that work in front of the launch, or wrap both in torch.library.custom_op.",
        )
    return [config.all_kwargs() for config in configs]


def _bound(
    kernel: Any, named: dict[str, Any], kwargs: dict[str, Any], choices: list[dict[str, Any]]
) -> dict[str, Any]:
    chosen = {name for choice in choices for name in choice}
    if twice := named.keys() & kwargs.keys() | chosen & {*named, *kwargs}:
        raise TypeError(f"{kernel.__name__}() got multiple values for argument {min(twice)!r}")
    defaults = {each.name: each.default for each in kernel.params if each.has_default}
    for name in chosen & defaults.keys():
        for choice in choices:
            choice.setdefault(name, defaults[name])
    arguments = {name: x for name, x in defaults.items() if name not in chosen} | named | kwargs
    if missing := set(kernel.arg_names) - arguments.keys() - chosen:
        raise TypeError(f"{kernel.__name__}() is missing the argument {min(missing)!r}")
    return arguments
