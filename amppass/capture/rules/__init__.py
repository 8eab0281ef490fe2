"""The features of torch and of Python that need a rule of their own.

To support one more function or op, add one entry to one of these tables:

- `decompositions.OPS` records an ATen op as other ops.
- `decompositions.FUNCTIONS` replaces a torch function or a tensor method. With the handler
  `on_real_kernel`, it runs on real values.
- `scalar_arguments._FORMULAS` lets a torch function take a number that changes between calls.
- `output._DEFERRED` calls a function of any library after the graph, on real values.
- `lookups._GETTERS` has the guard code ask a function of Python's or torch's on every call.
- `profile_hook._REFUSED_FUNCTIONS` refuses a Python function of any library.

A rule that needs parts of the trace is a `Rule` that `Tracer` builds. Its method `register` enters
its handlers into `base.Rules`. `function_mode` looks up those for torch functions, and
`profile_hook` watches all other code, with `caught_errors` for what that code catches.
`builtin_overrides` covers Python's builtins and `math`, `plain_types` `type` and `isinstance`,
`output` printing and logging, `value_reads` calls like `.item()`, `tensor_state` `.grad` and hooks,
`lookups` caches and Python's own state, and `torch_modes` autocast and inference mode. The files
`accelerate`, `anomaly_mode`, `attention`, `backward`, `distributed`, `dtensor`, `flex_attention`,
`fsdp`, `half_weights`, `indexing`, `legacy_constructors`, `rnn`, `schedulers` and `sparse` each
cover the feature of that name. `flex_pattern` is a part of `flex_attention`, and
`fsdp_unsynced` one of `fsdp`. `outside_optimizers` puts off an optimizer that cannot be traced, and
shares `late_numbers` with `schedulers`.

`triton_kernels` records a kernel's launch, with `triton_decorators` and `triton_memory`.
`custom_backward` watches what the `backward` of an `autograd.Function` returns.
"""

from amppass.capture.rules.accelerate import Accelerate
from amppass.capture.rules.anomaly_mode import Anomalies
from amppass.capture.rules.attention import Attention
from amppass.capture.rules.backward import Backward
from amppass.capture.rules.builtin_overrides import BuiltinOverrides
from amppass.capture.rules.custom_backward import CustomBackward
from amppass.capture.rules.decompositions import FUNCTIONS, OPS, PATCHES
from amppass.capture.rules.distributed import Distributed
from amppass.capture.rules.dtensor import DTensors
from amppass.capture.rules.flex_attention import FlexAttention
from amppass.capture.rules.fsdp import Fsdp
from amppass.capture.rules.function_mode import FunctionMode
from amppass.capture.rules.half_weights import HalfWeights
from amppass.capture.rules.indexing import Indexing
from amppass.capture.rules.lookups import Lookups
from amppass.capture.rules.output import Output
from amppass.capture.rules.outside_optimizers import OutsideOptimizers
from amppass.capture.rules.profile_hook import ProfileHook
from amppass.capture.rules.rnn import Rnn
from amppass.capture.rules.scalar_arguments import ScalarArguments
from amppass.capture.rules.schedulers import Schedulers
from amppass.capture.rules.sparse import Sparse
from amppass.capture.rules.tensor_state import TensorState
from amppass.capture.rules.torch_modes import register_modes
from amppass.capture.rules.triton_kernels import TritonKernels
from amppass.capture.rules.value_reads import ValueReads
