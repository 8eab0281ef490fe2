"""Follows the numbers and sizes that change between calls, and the branches on tensor data.

`scalars` has `Number`, which stands in for an int or a float and records its arithmetic in the form
that `expressions` defines. `scalar_ops` maps that arithmetic to ATen ops, `affine` finds the
distance between two such ints, and `format_strings` lets `%` take one. `sizes` turns changing sizes
into symbols. `branches` guesses a value that depends on data, and has the graph check the guess.
"""

from amppass.capture.symbolic.branches import Branches, Question
from amppass.capture.symbolic.expressions import Expr
from amppass.capture.symbolic.format_strings import (
    AS_A_FORMAT,
    TOKEN,
    Format,
    as_format,
    with_formats,
)
from amppass.capture.symbolic.scalars import Number, Numbers, is_plain_number, is_scalar
from amppass.capture.symbolic.sizes import SymbolicSizes
