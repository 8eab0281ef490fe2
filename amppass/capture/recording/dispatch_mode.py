"""The dispatch mode that turns each ATen op into nodes, without running it."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from amppass import _torch, ir
from amppass.capture.base import Rules, active_rules, cannot_follow, refuse, stack
from amppass.capture.recording import mutations
from amppass.capture.recording.aliasing import (
    Buffer,
    Values,
    refuse_conversion,
    same_layout,
    tensors_in,
)
from amppass.capture.recording.context import TraceContext
from amppass.capture.recording.rng import Draws
from amppass.capture.recording.subclasses import is_fake, make_wrapper
from amppass.capture.recording.views import View, views_of
from amppass.errors import AmpError
from amppass.ir import aten
from amppass.ir.operands import written_names

_METADATA = (aten.size.default, aten.stride.default)
_NEEDS_ONE_DTYPE = ir.MATMULS | ir.CONVOLUTIONS


# The elements of a constant that is compared with the others.
_MOST_COMPARED = 1024


class Recorder(_torch.TorchDispatchMode):
    supports_higher_order_operators = True  # so that it can refuse them by name

    def __init__(self, context: TraceContext, values: Values, draws: Draws) -> None:
        super().__init__()
        self._context, self._values, self._provenance = context, values, context.provenance
        self._draws, self._rules, self._program = draws, context.rules, context.program
        self._marker: Any = None
        # By its contents, so that layers which make equal ones stay alike.
        self._constants: dict[Any, fx.Node] = {}
        # The nodes of the last `mark`. A wrapper may get one for each of its inner tensors.
        self.markers: list[fx.Node] = []

    def register(self, rules: Rules) -> None:
        rules.ops[aten.lift_fresh.default] = self._constant
        rules.patches[Tensor, _torch.wrappers.CONSTRUCTOR] = make_wrapper

    def mark(self, marker: Any, tensor: Tensor) -> Tensor:
        """Pass a tensor through a marker op. To autograd it is a clone."""
        self._marker, self.markers = marker, []
        try:
            return tensor.clone()
        finally:
            self._marker = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if not isinstance(op, _torch.OpOverload):
            cannot_follow(
                f"The step calls the higher-order operator {op}, which amppass cannot trace.",
                "Write it as a Python loop or branch.",
            )
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op in _METADATA:  # C++ asks this way about a tensor with symbolic sizes
            return getattr(args[0], _torch.op_name(op))()
        if op.namespace == "c10d":
            refuse(
                f"The step calls {op}, a collective that amppass cannot put into the graph.",
                "Use all_reduce, broadcast or all_gather, or wrap the call in amppass.host.",
            )
        tensors = tensors_in((*args, *kwargs.values()))
        if any(map(_torch.wrappers.is_wrapper, tensors)):
            with self._context.paused():
                for tensor in tensors:
                    self._values.note_use(tensor)
            return NotImplemented  # its own dispatch comes back with ops on its inner tensors
        with self._context.internal(op, tensors):
            if _torch.is_composite(op):  # reaches a mode only when autograd is out of the way
                with self:
                    return op.decompose(*args, **kwargs)
            if op in self._rules.ops:
                with self:
                    return self._rules.ops[op](*args, **kwargs)
            for takes, handler in self._rules.tensor_kinds:
                if takes(op, tensors):
                    marker, self._marker = self._marker, None
                    with self:
                        return handler(marker or op, args, kwargs)
            try:
                return self._record(op, args, kwargs, tensors)
            except AmpError:
                raise
            except Exception as error:
                _require_real_kernel(error, op, args, kwargs)
            with self:  # it raises what plain PyTorch would have raised
                return self._rules.run_op(op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return self._view(op, args, kwargs)
        if op is aten._to_copy.default and not tensors:  # `vmap` converts a Python number so
            number = self._program.scalar(args[0], kwargs["dtype"], torch.device("cpu"))
            return self._values.tensor(number)
        after_gradient = self.follows_gradient(tensors)
        nodes, keywords = _torch.pytree.tree_map(self._operand, (args, kwargs))
        if op.overloadpacket in mutations.BATCH_NORMS:
            results, statistics = mutations.emit_batch_norm(self._program, op, nodes)
            for running, new in zip(args[3:5], statistics, strict=False):
                self._values.write(running, new)
            return tuple(map(self._values.tensor, results))
        if written_names(op):
            result = self._mutate(op, args, kwargs, nodes, keywords)
        else:
            result = self.results(self._emit(op, nodes, keywords))
        for tensor in tensors_in([result]):
            self.note_result(self._values.alias(tensor).buffer, after_gradient)
        return result

    def note_result(self, buffer: Buffer, after_gradient: bool) -> None:
        if after_gradient and buffer.is_written and buffer.real.requires_grad:
            self._provenance.note_update()
        # The user's own tensors go on to the next forward pass.
        buffer.after_gradient = not buffer.input and (after_gradient or self._marker is ir.gradient)

    def follows_gradient(self, operands: list[Tensor]) -> bool:
        """Whether the op works on finished gradients. If so, its nodes are kept in fp32.

        That ends where a value meets a parameter in a new forward pass, as a perturbed input does.
        """
        if self._provenance.now.in_formula:
            return False
        buffers = [self._values.alias(operand).buffer for operand in operands]
        pairs = zip(operands, buffers, strict=True)
        if torch.is_grad_enabled() and any(x.requires_grad and b.input for x, b in pairs):
            return False
        updating = self._is_updating()
        if not (updating or any(buffer.after_gradient for buffer in buffers)):
            return False
        notes = ir.notes(self._program.origin)
        notes.keep_fp32, notes.in_optimizer = "it works on finished gradients", updating
        return True

    def _is_updating(self) -> bool:
        now = self._provenance.now
        return now.in_optimizer and not (now.modules or torch.is_grad_enabled())

    def _device_for_scalar(self, asked: Any) -> Any:
        """A step count starts on the GPU, where it will stay. The graph then needs no CPU code."""
        if not self._is_updating():
            return asked
        device, *others = self._devices_of_weights or [asked]
        return asked if others else device

    @functools.cached_property
    def _devices_of_weights(self) -> set[torch.device]:
        groups = (g for each, _ in self._context.reachable.optimizers for g in each.param_groups)
        with self._context.paused():
            return {weight.device for group in groups for weight in group["params"]}

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._values.read(value)
        if isinstance(value, torch.Generator):
            return self._draws.generator(value)
        return value

    def _emit(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket in mutations.BATCH_NORM_BACKWARDS:
            op, args = mutations.native_batch_norm_backward(args)
        elif op.overloadpacket in _NEEDS_ONE_DTYPE:
            args = self._agree_on_dtype(args)
        elif op is aten._to_copy.default and _in_module_conversion():
            refuse_conversion()
        elif op in (aten.zeros.default, aten.ones.default) and not args[0]:
            kwargs = kwargs | {"device": self._device_for_scalar(kwargs.get("device"))}
        elif op is aten._unsafe_view.default:
            op = aten.reshape.default
        elif op is aten.clone.default and self._marker and _can_be_gradient(ir.val(args[0])):
            self.markers.append(marker := self._program.emit(self._marker, *args))
            ir.notes(marker).phase = "backward"
            return marker
        return self._draws.settle(self._program.emit(op, *args, **kwargs))

    def _agree_on_dtype(self, args: Any) -> Any:
        """Widen 16-bit operands that meet fp32 ones, as they may in a step written for autocast."""
        dtypes = {ir.dtype_of(arg) for arg in args} - {None}
        if len(dtypes) == 1:
            return args
        if not dtypes <= {torch.float32, *ir.HALF_DTYPES}:
            raise RuntimeError(f"operands of different dtypes: {dtypes}")
        return fx.map_arg(args, lambda node: self._program.convert(node, dtype=torch.float32))

    def results(self, node: fx.Node | tuple[fx.Node, ...]) -> Any:
        if isinstance(node, tuple):
            return tuple(map(self.results, node))
        value = ir.val(node)
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            self._rules.escalation.use_real_kernel()
            refuse(f"{node.target} makes a sparse or nested tensor here.", "Use a dense tensor.")
        if isinstance(value, (tuple, list)):
            return type(value)(self.results(self._program.item(node, i)) for i in range(len(value)))
        return self._values.tensor(node) if isinstance(value, Tensor) else value

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        base, faking = args[0], self._program.faking
        if op is aten.detach_.default:
            return base
        if op.is_view:
            result = self._values.fakes.view(op, *args, **kwargs)
            parts = [result] if isinstance(result, Tensor) else result
            for part, view in zip(parts, views_of(op, args, kwargs, result), strict=True):
                self._values.view(base, view, part)
            return result
        if op is aten.resize_.default and is_fake(base) and not base.numel():
            like = {"dtype": base.dtype, "device": base.device}
            with faking():
                op(*args, **kwargs)
            return self._values.tensor(
                self._program.emit(aten.empty.memory_format, args[1], **like), base
            )
        pure = mutations.pure_form(op)
        if not is_fake(base) or pure is None or not pure.is_view:
            refuse(
                f"The step changes the shape or storage of a tensor in place ({op}).",
                "Use the form that returns a new tensor.",
            )
        with faking():
            op(*args, **kwargs)
        return self._values.view(base, View(pure, args[1:], kwargs), base)

    def _mutate(self, op: Any, args: Any, kwargs: Any, nodes: Any, keywords: Any) -> Any:
        program, given = self._program, _torch.by_name(op, args, kwargs)
        if op.namespace != "aten":
            self._rules.leave_optimizer(f"It updates with a kernel of its own, {op}.", False)
        targets = [given.get(name) for name in written_names(op)]
        if op is aten.copy_.default and same_layout(ir.val(nodes[0]), ir.val(nodes[1])):
            node = program.emit(aten.clone.default, nodes[1])
        else:
            if op is aten.lerp_.Scalar or op is aten.lerp_.Tensor:
                nodes = self._agree_on_dtype(nodes)
            node = self._draws.settle(mutations.emit_pure(program, op, nodes, keywords))
        value = ir.val(node)
        items = (
            [node]
            if isinstance(value, Tensor)
            else [program.item(node, i) for i in range(len(value))]
        )
        for target, new in zip(targets, items[-len(targets) :], strict=True):
            if isinstance(target, list):
                for index, each in enumerate(target):
                    self._write(op, each, program.item(new, index))
            elif target is not None:
                self._write(op, target, new)
        fills_zero = op is aten.fill_.Scalar and args[1] == 0
        if op is aten.zero_.default or fills_zero:
            self._values.alias(args[0]).buffer.zeroed = True
        fresh, written = iter(items), iter(targets)
        results = [
            next(written) if returned.alias_info else self.results(next(fresh))
            for returned in _torch.schema(op).returns
        ]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _write(self, op: Any, target: Tensor, new: fx.Node) -> None:
        old = self._values.read(target)
        before, after = ir.val(old), ir.val(new)
        if before.shape != after.shape or not torch.can_cast(after.dtype, before.dtype):
            if before.numel() or not is_fake(target):
                raise RuntimeError(f"the result of {op} does not fit the tensor that it writes")
            with self._program.fake_mode:  # an empty out= tensor takes the size of the result
                target.resize_(after.shape)
            self._values.tensor(new, like=target)
            return
        if not same_layout(before, after):
            new = self._program.emit(aten.copy.default, old, new)
        self._values.write(target, new)

    def _constant(self, tensor: Tensor) -> Tensor:
        """A tensor that the step made from Python data."""
        if is_fake(tensor):
            return tensor
        program, device = self._program, self._device_for_scalar(tensor.device)
        with self._context.paused():
            if tensor.ndim == 0:
                return self._values.tensor(program.scalar(tensor.item(), tensor.dtype, device))
            is_small = tensor.numel() <= _MOST_COMPARED
            contents = repr(tensor.tolist()) if is_small else len(self._constants)
            key = tensor.dtype, tensor.device, tensor.shape, tensor.stride(), contents
            if key not in self._constants or _torch.is_erased(self._constants[key]):
                self._constants[key] = program.add_constant(tensor.clone())
            constant = self._constants[key]
            return self._values.tensor(program.emit(aten.clone.default, constant))


def _can_be_gradient(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()


def _in_module_conversion() -> bool:
    return any(frame.f_code is _torch.MODULE_CONVERSION for frame in stack())


def _require_real_kernel(error: Exception, op: Any, args: Any, kwargs: Any) -> None:
    """Return if the real kernel should be tried for an op that has failed on fake tensors."""
    if isinstance(error, _torch.DataDependentOutputException):
        refuse_value_read()
    leaves = _torch.pytree.tree_leaves((args, kwargs))
    sizes = [n for x in leaves for n in getattr(x, "shape", [x]) if isinstance(n, torch.SymInt)]
    is_missing = isinstance(error, _torch.UnsupportedOperatorException) or op.namespace != "aten"
    if sizes and not (is_missing or any(map(_torch.depends_on_data, sizes))):
        raise error  # the trace is repeated with plain sizes


def refuse_value_read() -> NoReturn:
    if rules := active_rules():
        rules.escalation.use_real_kernel()
    cannot_follow(
        "The step hands the value of a tensor to code that a graph cannot follow.",
        "Keep it as a tensor, or move that line into a function that needs no gradient.",
    )


def is_size_error(error: BaseException) -> bool:
    return isinstance(error, GuardOnDataDependentSymNode)
