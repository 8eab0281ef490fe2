"""Casts a shard before it is gathered, so that half the bytes travel.

1. That needs every reader to take the weight in 16 bits. An embedding or a norm does not.
2. Each rank then checks its own shard for an overflow.

    cast(gather(s), bf16)      ->      gather(cast(s, bf16))
"""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.shard_traffic import narrowed_dtype


def narrow_gathers(program: Program) -> None:
    for gather in program.find(ir.gather):
        if not (dtype := narrowed_dtype(gather)):
            continue
        shard = gather.all_input_nodes[0]
        checks = [user for user in gather.users if user.target is ir.overflow_check]
        casts = [user for user in gather.users if user not in checks]
        for check in checks:
            check.update_arg(0, shard)
        with program.before(gather):
            gather.update_arg(0, program.emit(ir.cast, shard, dtype))
        program.retype(gather)
        for cast in casts:
            program.bypass(cast)
