"""What `step.explain()` and `amppass.compare` return, as text and as pictures."""

from amppass.report.audit import Audit, LayerError, describe_repair
from amppass.report.comparison import Comparison, Row
from amppass.report.explanation import Explanation
from amppass.report.facts import Facts, Retrace

__all__ = [
    "Audit",
    "Comparison",
    "Explanation",
    "Facts",
    "LayerError",
    "Retrace",
    "Row",
    "describe_repair",
]
