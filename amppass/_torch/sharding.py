"""The private parts of DTensor and of FSDP2. Neither is imported unless the user has."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LOCAL, SPEC = "_local_tensor", "_spec"
FSDP2_PACKAGE = "torch.distributed.fsdp._fully_shard"
FSDP_STATE_MODULE = f"{FSDP2_PACKAGE}._fsdp_state"
FSDP_HOOKS = "_pre_forward", "_post_forward"
# The method of a group of parameters that reduces their gradients in a plain backward pass.
FSDP_REDUCE = "post_backward"
# The one that `reset_iter_state()` calls, from torch 2.13 on.
FSDP_RESET = "_reset_iter_state"
_ACCUMULATED = "unsharded_accumulated_grad"
_FSDP_COLLECTIVES = f"{FSDP2_PACKAGE}._fsdp_collectives"


def dtensor_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: Any) -> bool:
    return type(value) is dtensor_class()


def local_of(value: Any) -> Any:
    """A DTensor's tensor on this rank, without autograd. Anything else as it is."""
    return value._local_tensor if is_dtensor(value) else value


def spec_of(tensor: Any) -> Any:
    """A DTensor's mesh, placements and global shape."""
    return tensor._spec


def distributed(local: Tensor, spec: Any) -> Tensor:
    """The DTensor with this local tensor, whose dtype it takes."""
    if spec.tensor_meta.dtype != local.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=local.dtype))
    return dtensor_class()(local, spec, requires_grad=False)


def in_place_of(old: Tensor, local: Tensor) -> Tensor:
    return distributed(local, spec_of(old)) if is_dtensor(old) else local


def shard_of(whole: Tensor, spec: Any) -> Tensor:
    """The DTensor of a tensor that every rank holds. Nothing is sent."""
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    return distribute(whole, spec.mesh, spec.placements, src_data_rank=None)


def sharding_rules() -> list[tuple[Any, str]]:
    """The methods in which DTensor works out placements, by running ops of its own."""
    dispatcher = dtensor_class()._op_dispatcher
    methods = (
        (type(dispatcher), "_propagate_op_sharding_dispatch_slow_path"),
        (type(dispatcher.sharding_propagator), "propagate"),
        (type(dispatcher.sharding_propagator), "_propagate_tensor_meta_non_cached"),
    )
    return [each for each in methods if hasattr(*each)]


def collective_wrapper() -> tuple[Any, str]:
    """The function that puts off the wait for a functional collective."""
    return sys.modules["torch.distributed._functional_collectives"], "_maybe_wrap_tensor"


class Shard(NamedTuple):
    """One parameter under `fully_shard`."""

    # Each module that holds it, with its name there.
    slots: list[tuple[nn.Module, str]]
    dim: int
    # Along `dim`, once it is gathered. With tensor parallelism that gives a DTensor of this spec.
    length: int
    gathered_spec: Any
    group: Any
    # With hybrid sharding, the ranks that hold the same shard.
    replicas: Any


def is_fsdp(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_state(module: Any) -> Any:
    return module._get_fsdp_state()


def fsdp_modules(module: Any) -> tuple[nn.Module, ...]:
    """The modules that were sharded in one call with this one."""
    return fsdp_state(module)._modules


def fsdp_device(module: Any) -> torch.device:
    return fsdp_state(module)._device


def fsdp_policy(module: Any) -> Any:
    return fsdp_state(module)._mp_policy


def fsdp_groups(module: Any) -> list[Any]:
    """Torch 2.11 has at most one for a module."""
    state = fsdp_state(module)
    several = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group])) if several is None else several


def fsdp_shards(group: Any) -> list[Shard]:
    def shard(each: Any) -> Shard:
        info, dim = each._module_info, each.fsdp_placement.dim
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        spec = getattr(each, "_unsharded_dtensor_spec", None) or getattr(each, "_tp_spec", None)
        groups = ("shard_process_group", "replicate_process_group")
        return Shard(
            [(info.module, info.param_name), *shared],
            *(dim, each._orig_size[dim], spec),
            *(getattr(each.mesh_info, name, None) for name in groups),
        )

    return list(map(shard, group.fsdp_params))


def fsdp_reshards(module: Any, group: Any) -> bool | None:
    """`reshard_after_forward`. None leaves it to FSDP, which does so for all but the root."""
    if fsdp_state(module)._auto_reshard_after_forward:
        return None
    return group.post_forward_mesh_info is not None


def fsdp_unsupported(module: Any, group: Any) -> str | None:
    held, shared = vars(group), vars(fsdp_state(module)._state_ctx)
    found = {
        "CPU offload (CPUOffloadPolicy)": "CPU" in type(group.offload_policy).__name__,
        "set_all_reduce_hook": group._all_reduce_hook is not None,
        "set_custom_all_gather": _is_custom(group._all_gather_comm),
        "set_custom_reduce_scatter": _is_custom(group._reduce_scatter_comm),
        "set_custom_all_reduce": _is_custom(held.get("_all_reduce_comm")),
        "set_reduce_scatter_input_fn": _is_custom(held.get("_prepare_reduce_scatter_inputs")),
        "set_reduce_scatter_unused_params": held.get("reduce_scatter_unused_params"),
        "set_manual_backward_finalization": shared.get("manual_backward_finalization"),
        "a plain call's gradients under set_requires_all_reduce(False)": (
            group._partial_reduce_output is not None
        ),
        "a weight of a tensor subclass, such as a quantized one": any(
            hasattr(local_of(each.sharded_param), "__tensor_flatten__")
            for each in group.fsdp_params
        ),
        "replicate()": not hasattr(group.mesh_info, "shard_process_group"),
        "dp_mesh_dims": getattr(group.mesh_info, "is_spmd_mesh", False),
    }
    return next((name for name, is_used in found.items() if is_used), None)


def _is_custom(part: Any) -> bool:
    return part is not None and getattr(part, "__module__", None) != _FSDP_COLLECTIVES


def fsdp_reshard(group: Any) -> bool:
    """Undo what plain calls have gathered, or have begun to. Returns whether there was any."""
    if group.is_sharded and group._all_gather_result is None:
        return False
    group.wait_for_unshard()
    group._to_sharded()
    return True


def fsdp_take_gradients(group: Any) -> list[tuple[int, Tensor]]:
    """The whole gradients that plain calls have not reduced, by their place in the group."""
    taken = []
    for index, each in enumerate(group.fsdp_params):
        if (whole := getattr(each, "_unsharded_param", None)) is None:
            continue
        # Torch 2.16 sums them in `.grad` alone.
        older = [(each, _ACCUMULATED)] if _ACCUMULATED in vars(each) else []
        for holder, name in (*older, (whole, "grad")):
            if (grad := getattr(holder, name)) is not None:
                local = each._get_grad_inner_tensor(grad)
                taken.append((index, local.to(each.sharded_param.dtype)))
                setattr(holder, name, None)
    return taken


def fsdp_reset_drops_gradients(group: Any) -> bool:
    """Torch 2.13 says that it drops the whole gradients too, but keeps them."""
    return "grad" in getattr(type(group), FSDP_RESET).__code__.co_names


def fsdp_give_gradient(group: Any, index: int, grad: Tensor) -> None:
    """Put a whole gradient where a plain backward pass finds it."""
    each, spec = group.fsdp_params[index], fsdp_shards(group)[index].gathered_spec
    if not hasattr(each, "_unsharded_param"):  # no plain call has gathered it yet
        group.unshard()
        group.wait_for_unshard()
    whole = each._unsharded_param
    grad = grad.to(getattr(whole, "grad_dtype", None) or whole.dtype)
    grad = distributed(grad, spec) if spec else grad
    whole.grad = grad if whole.grad is None else whole.grad + grad


def fsdp_parameter(group: Any, index: int) -> Any:
    return group.fsdp_params[index].sharded_param
