"""What `step.explain()` and `amppass.compare` return, as text and as pictures."""

from amppass.report.audit import Audit, LayerError, describe_repair
from amppass.report.comparison import Comparison, Row
from amppass.report.explanation import Explanation
from amppass.report.facts import Facts, Retrace
