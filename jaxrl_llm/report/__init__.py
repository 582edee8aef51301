"""Reports on runs: a self-contained HTML page, a run's warnings, and its samples as a table."""

from jaxrl_llm.report.page import warnings, write
from jaxrl_llm.report.responses import samples

__all__ = ["samples", "warnings", "write"]
