"""Made-up run folders, and their report as a parser sees it."""

import json
from html.parser import HTMLParser

import numpy as np

from jaxrl_llm import report
from jaxrl_llm.run.folder import Folder
from jaxrl_llm.storage.outputs import held

SETTINGS = {"kind": "run", "method": "mine", "task": "sums", "steps": 20, "prompts": 4, "group": 8}
MARKUP = '</div></td>"><script>alert(1)</script><img src=x>{{ 7 * 7 }}'


def make(folder, metrics, settings=None, steps=20, **logs):
    """A run folder. A metric is one value for every step, or a list of them."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"format_version": 1, "settings": SETTINGS | (settings or {})}
    (folder / "config.json").write_text(json.dumps(config))
    logs["metrics"] = [
        {"step": i + 1} | {k: x[i] if isinstance(x, list) else x for k, x in metrics.items()}
        for i in range(steps)
    ]
    for name, lines in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


class Page(HTMLParser):
    """The report of some runs, as a parser sees it."""

    def __init__(self, *folders):
        super().__init__()
        out = folders[0] / "page.html"
        report.write(folders, out)
        self.source, self.tags, self.texts, self.charts = out.read_text("utf-8"), [], [], {}
        self.feed(self.source)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.append((tag, attrs))
        if "aria-label" in attrs:
            self._lines = self.charts[attrs["aria-label"].removesuffix(" by step")] = []
        if tag == "polyline" and self.charts:
            self._lines.append(np.array([x.split(",") for x in attrs["points"].split()], float))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data)


PIECES = [" a", "\n\n", "", "猫", "\x00", "  "]


def response(step, number, pieces=PIECES, **line):
    """A line of samples.jsonl, its tokens and their advantages, all different from any other's."""
    draw, count = np.random.default_rng([step, number]), len(pieces)
    trained = np.arange(count) != 1
    logp, entropy, advantage = np.where(trained, draw.exponential(size=(3, count)), np.nan)
    tokens = {"step": step, "ids": draw.integers(200_000, size=count), "trained": trained}
    tokens |= {"logp": -np.float32(logp), "entropy": np.float32(entropy), "pieces": pieces}
    line = {"step": step, "prompt": f"p{step}", "completion": "".join(pieces)} | line
    return {"finished": True, "rewards": {"r": number}} | line, tokens, np.float32(advantage - 1)


def group(step):
    return [response(step, i, PIECES[: 6 - 3 * i]) for i in range(3)]


def log(out, steps, lag=0, group=group, resumed_at=None):
    """Write these steps as a run does."""
    with held(out, "run") as output:
        folder = Folder(output)
        folder.write_config({"kind": "run", "lag": lag, "steps": 9, "prompts": 1, "group": 3})
        if resumed_at is not None:
            folder.rewind(resumed_at)
        for step in steps:
            lines, tokens, _ = zip(*group(step), strict=True)
            logs = {"samples": lines, "tokens": tokens, "metrics": [{"step": step, "reward": 1}]}
            if (of_step := step - lag) > 0:
                own = {"step": step, "of_step": of_step}
                logs["advantages"] = [own | {"advantage": x} for *_, x in group(of_step)]
            folder.append(logs)
        output.upload()
    return out
