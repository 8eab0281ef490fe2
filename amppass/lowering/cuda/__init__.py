"""The rewrites that serve an NVIDIA GPU alone."""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program
from amppass.lowering.conversions import convert_last
from amppass.lowering.cuda.multi_tensor import launch_together
from amppass.lowering.cuda.reductions import spell_out_reductions
from amppass.lowering.cuda.stacks import select_instead_of_stacking
from amppass.lowering.cuda.tasks import is_parameter_shaped, parameter_shapes

CUDA_SETTINGS = {
    # Kernels that share only a scalar are fused too.
    "score_fusion_memory_threshold": 1,
    # Inductor stores an expression once it is this long. That is in fp32, in front of the cast, and
    # the gradient of the logits must not be.
    "realize_opcount_threshold": 100,
    "realize_acc_reads_threshold": 16,
}


def use_multi_tensor_kernels(program: Program) -> None:
    spell_out_reductions(program)
    shapes = parameter_shapes(program)
    views = (node for node in program.nodes if ir.is_view(node))
    convert_last(program, [node for node in views if is_parameter_shaped(node, shapes)])
    launch_together(program)
    select_instead_of_stacking(program)
