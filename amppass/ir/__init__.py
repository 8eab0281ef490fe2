"""The graph, with the role of each input and output, and the amppass ops."""

from amppass.ir.abridged import layers_behind, note_carried
from amppass.ir.body import Body, Driver, add_call, body_of, call, replace_program
from amppass.ir.compact import GROUP, SMALL, decode, encode, group_count, group_scales, spread
from amppass.ir.compact_tensor import CompactTensor, is_compactable
from amppass.ir.findings import Findings, report_findings, suspects
from amppass.ir.flags import agree, hold_writes, is_gated
from amppass.ir.limits import Limit, OperandCheck, call_checked, has_limits, limits_of
from amppass.ir.masters import dither, follow, remainder
from amppass.ir.nodes import (
    CONVOLUTIONS,
    MASK_POSITIONS,
    MATMULS,
    acts,
    ancestors,
    base_of,
    copy_node,
    descendants,
    descendants_before,
    dim_order_after,
    dtype_of,
    factors,
    forward_of,
    group_of,
    is_attention_kernel,
    is_collective,
    is_exchange,
    is_foreign,
    is_heavy,
    is_pinned,
    is_plain_copy,
    is_pointwise,
    is_random,
    is_unwritten,
    is_view,
    is_write,
    line_of,
    main_device,
    module_of,
    op_behind,
    packet,
    reachable,
    stored_in,
    val,
    weight_behind,
    widened_from,
)
from amppass.ir.notes import NAME_KEYS, Notes, notes
from amppass.ir.omission import Layer, Omission
from amppass.ir.opaque_call import Strayed, TensorForm, describe_results, handle_for, opaque
from amppass.ir.ops import (
    FP8,
    FP16_OVERFLOW,
    FP32_ATTENTION_BACKENDS,
    HALF_DTYPES,
    aten,
    attention,
    attention_backward,
    average,
    bernoulli,
    cast,
    collectives,
    commit,
    finite_check,
    first_true,
    fp8_scale,
    generator_state,
    gradient,
    grouped_mm,
    is_fp8,
    only_first,
    overflow_check,
    propose,
    range_factor,
    rewind_unless,
    scale,
    scaled_mm,
    seed,
    to_fp8,
    unscale,
    update_check,
    update_scale,
)
from amppass.ir.packed_attention import packed_attention, packed_attention_backward
from amppass.ir.precision_plan import PrecisionPlan, Repair, target_of
from amppass.ir.program import ALIGNMENT, ORIGIN_KEYS, Program
from amppass.ir.recurrent import Layers, layers_of, rnn, rnn_backward
from amppass.ir.shards import gather, scatter_sum
from amppass.ir.signature import Input, Output, Signature, Summed
from amppass.ir.skip_causes import SkipCause
from amppass.ir.user_kernels import triton_launch
