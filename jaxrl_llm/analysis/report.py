"""`report.html`: a run's curves, completions and settings on one self-contained page."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_CURVES = ("reward", "length", "truncated", "tied_groups", "entropy", "grad_norm")


def _curves(metrics: Mapping[str, np.ndarray]) -> str:
    figure = Figure(figsize=(10, 5), layout="constrained")
    steps = metrics["step"]
    for axes, name in zip(figure.subplots(2, 3, sharex=True).flat, _CURVES, strict=True):
        axes.plot(steps, metrics[name], marker="." if len(steps) < 50 else "")
        axes.set_title(name.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.supxlabel("step")
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n\n".join(m["content"] for m in content)


def render(
    settings: Mapping[str, Any],
    metrics: Mapping[str, np.ndarray],
    samples: Sequence[Mapping[str, Any]],
    held_out: Sequence[Mapping[str, Any]],
) -> str:
    """The page, with the samples of the first and last steps. All text in it is escaped."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters |= {"text": _text, "json": json.dumps}
    ends = metrics["step"][[0, -1]]
    return pages.get_template("report.html.jinja").render(
        settings=settings,
        metrics=metrics,
        curves=_curves(metrics),
        samples=[sample for sample in samples if sample["step"] in ends],
        held_out=held_out,
    )
