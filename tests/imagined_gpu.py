"""Takes a step as far toward an H100 as a CUDA build of torch can without one.

Autograd needs a driver even for fake tensors. So the step is captured on the CPU, and its graph is
moved to fake CUDA tensors before the passes.
"""

import contextlib
import dataclasses
import re
import types
from unittest import mock

import torch
from torch import fx

from amppass import _torch, ir, pipeline
from amppass.capture import History, Request, capture
from amppass.lowering import Inductor
from amppass.options import Options

CUDA = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 * 2**30,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 * 2**20,
    gcnArchName="",
)


@dataclasses.dataclass
class Emitted:
    """What Inductor has written for one graph."""

    source: str
    graph: object
    static_inputs: list

    @property
    def launches(self):
        return re.findall(r"^ +(triton_\w+)\.run\(", self.source, re.MULTILINE)

    @property
    def kernels(self):
        found = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", self.source, re.DOTALL)
        return dict(found)


def _move_to_cuda(program):
    def moved(arg):
        return CUDA if isinstance(arg, torch.device) else arg

    program.device = CUDA
    for node in program.nodes:
        value = ir.val(node)
        if node.op == "placeholder":
            with program.fake_mode:
                like = torch.empty_strided(
                    value.shape, value.stride(), dtype=value.dtype, device=CUDA
                )
            node.meta["val"] = like
        elif node.op == "call_function":
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
            node.meta["val"] = program.evaluate(node.target, node.args, node.kwargs)


@contextlib.contextmanager
def _hardware():
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config, scheduler
    from triton.backends.compiler import GPUTarget
    from triton.runtime.driver import driver

    tensor = torch.tensor
    active = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0
    )

    def constant(*args, **kwargs):
        on_gpu = kwargs.get("device") == CUDA and not torch._guards.active_fake_mode()
        with _torch.FakeTensorMode() if on_gpu else contextlib.nullcontext():
            return tensor(*args, **kwargs)

    answers = [
        (torch.cuda, "get_device_properties", H100),
        (torch.cuda, "get_device_capability", (9, 0)),
        (torch.cuda, "current_device", 0),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface, "get_device_properties", H100),
        (CudaInterface, "current_device", 0),
        (CudaInterface.Worker, "get_device_properties", H100),
        (scheduler, "has_triton", True),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, lambda *_, a=answer, **__: a))
        stack.enter_context(mock.patch.object(driver, "_active", active))
        stack.enter_context(mock.patch.object(torch, "tensor", constant))
        need_real_tensors = {"pattern_matcher": False, "joint_graph_constant_folding": False}
        stack.enter_context(
            config.patch(
                fx_graph_cache=False,
                compile_threads=1,
                use_static_cuda_launcher=False,
                **need_real_tensors,
            )
        )
        yield


def emit(function, *args, **options):
    """The rewritten program, and what Inductor writes for it: the main graph comes last."""
    from torch._inductor import compile_fx
    from torch._inductor.graph import GraphLowering

    checked, emitted = Options(**options), []
    program = capture(function, Request(args, {}), checked, History()).program

    class Written(BaseException):
        pass

    def write(graph):
        raise Written(graph.codegen()[0].value, graph)

    def inner(*args, **kwargs):
        try:
            compile_inner(*args, **kwargs)
        except Written as written:
            emitted.append(Emitted(*written.args, kwargs["static_input_idxs"]))
        return mock.Mock(spec=["_boxed_call", "__call__"])

    compile_inner = compile_fx.compile_fx_inner
    with (
        _hardware(),
        mock.patch.object(GraphLowering, "compile_to_module", write),
        mock.patch.object(compile_fx, "compile_fx_inner", inner),
    ):
        _move_to_cuda(program)
        passes = pipeline.passes_for(program, checked, False, frozenset())
        program = pipeline.rewrite(program, passes)
        Inductor(checked, "step", print).lower(program)
    return program, emitted


def compile_ahead(name, source):
    """Compile one kernel to a binary for sm_90. Returns its PTX."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers

    with _hardware(), mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        kernel = getattr(PyCodeCache.load(source), name)
        compiled = kernel._precompile_config(kernel.configs[0]).kernel
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]
