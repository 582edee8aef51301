"""Choose the responses that a page shows, and the shade of each response and token.

The page has no scripts. A token has a class for its level on each scale, and a response has its
rank by each score. The style sheet uses those that the reader's radio buttons choose.
"""

import html
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.report import as_text, logs, rounding
from jaxrl_llm.report.responses import LoggedResponse

_RESPONSES = 8  # of each step
_TOKENS = 24_000  # that are coloured on one page, at about 100 bytes each
_TOKEN_CHARACTERS = 200
_SCORES = 24  # that the reader can sort by
_NATS = (0.1, 0.5, 1, 2, 4, 8)
_OF_TOP = (0.01, 0.1, 0.25, 0.5)  # where an advantage gets its next shade


class Scale(NamedTuple):
    """The shades for one of a token's values. Level `i` is from `edges[i - 1]` to `edges[i]`."""

    key: str
    title: str
    edges: Sequence[float]
    shades: Sequence[float]  # of each level, from -1 to 1, where 0 has no colour

    @property
    def letter(self) -> str:
        """A token's class is this and its level."""
        return self.key[0]


def _scales(responses: Sequence[LoggedResponse]) -> list[Scale]:
    """A scale for each value that some token has. Only that of the advantage follows the data."""

    def known(key: str) -> np.ndarray:
        values = np.concatenate([[], *(x.tokens[key] for x in responses if x.tokens)])
        return values[np.isfinite(values)]

    darker = np.linspace(0, 1, len(_NATS) + 1).tolist()
    sizes = np.abs(known("advantage"))
    sizes = sizes[sizes > rounding.SHARE * sizes.max(initial=0)]
    most = float(np.quantile(sizes, 0.99)) if sizes.size else 1.0  # so that no outlier pales all
    unit = 10.0 ** math.floor(math.log10(most))
    edges = [share * unit * next(k for k in (1, 2, 4, 10) if k * unit >= most) for share in _OF_TOP]
    both_ways = np.linspace(-1, 1, 2 * len(edges) + 1).tolist()
    scales = [
        Scale("logp", "log-prob", [-x for x in reversed(_NATS)], darker[::-1]),
        Scale("entropy", "entropy", _NATS, darker),
        Scale("advantage", "advantage", [-x for x in reversed(edges)] + edges, both_ways),
    ]
    return [scale for scale in scales if known(scale.key).size]


def _most_tokens(responses: Sequence[LoggedResponse]) -> int:
    """How many tokens of each response can be coloured. Short ones leave more for the others."""
    lengths, left = sorted(len(x.tokens["ids"]) for x in responses if x.tokens), _TOKENS
    for i, length in enumerate(lengths):
        if length > (fair := left // (len(lengths) - i)):
            return fair
        left -= length
    return _TOKENS


def _coloured(tokens: dict[str, Any], part: slice, scales: Sequence[Scale]) -> str:
    """An element for each token in `part`. There are too many to leave to the template."""
    places = range(len(tokens["ids"]))[part]
    classes = [[] if trained else ["context"] for trained in tokens["trained"][part]]
    titles = [[f"#{i}", f"id {tokens['ids'][i]}"] for i in places]
    for scale in scales:
        values = tokens[scale.key][part]
        levels = np.digitize(values, scale.edges).tolist()
        for own, title, value, level in zip(classes, titles, values.tolist(), levels, strict=True):
            if not math.isnan(value):
                own.append(f"{scale.letter}{level}")
                title.append(f"{scale.title} {value:.6g}")
    elements = []
    for piece, own, title in zip(tokens["pieces"][part], classes, titles, strict=True):
        shown = html.escape(as_text.text(piece, _TOKEN_CHARACTERS))
        # A line's end gets a mark, to have something to colour. HTML would read \r as a second one.
        shown = shown.replace("\r", "␍").replace("\n", "<u></u>\n")
        elements.append(f'<i class="{" ".join(own)}" title="{", ".join(title)}">{shown}</i>')
    return "".join(elements)


def _tokens(tokens: dict[str, Any], most: int, scales: Sequence[Scale]) -> str:
    """A response as escaped HTML. If it has more than `most` tokens, its middle is plain text."""
    count = len(tokens["ids"])
    if count <= most:
        return _coloured(tokens, slice(None), scales)
    start, end = most // 2, count - most // 2
    middle = html.escape(as_text.text("".join(tokens["pieces"][start:end])))
    return (
        _coloured(tokens, slice(start), scales)
        + f'<span class="plain" title="{end - start:,} tokens are not coloured">{middle}</span>'
        + _coloured(tokens, slice(end, None), scales)
    )


def chosen(group: Sequence[LoggedResponse]) -> list[LoggedResponse]:
    """Some of a step's responses, spread from its best to its worst."""
    ranked = sorted(group, key=lambda x: -np.nan_to_num(x.scores()["reward"], nan=-np.inf))
    return logs.spread(ranked, _RESPONSES)


def _scores(response: LoggedResponse) -> dict[str, float]:
    """Those to show. A lone reward goes by its own name, without a sum."""
    scores = response.scores()
    if sum(name.startswith("reward/") for name in scores) < 2:
        del scores["reward"]
    return scores | ({"tokens": len(response.tokens["ids"])} if response.tokens else {})


class Completions:
    """What the template needs for the `responses` of a page, which share their scales."""

    def __init__(self, responses: Sequence[LoggedResponse]) -> None:
        self.scales, self._most = _scales(responses), _most_tokens(responses)
        values: dict[str, list[float]] = {}
        for scores in map(_scores, responses):
            for name, value in scores.items():
                values.setdefault(name, []).extend([value] if math.isfinite(value) else [])
        names = sorted((x for x in values if values[x]), key=lambda x: x == "tokens")[:_SCORES]
        self.ranges = {name: (min(values[name]), max(values[name])) for name in names}

    def by_prompt(
        self, responses: Sequence[LoggedResponse]
    ) -> list[tuple[Any, list[dict[str, Any]]]]:
        """Each prompt in turn, and what to show of the responses to it."""
        prompts = itertools.groupby(responses, lambda x: x.line.get("prompt", ""))
        return [(prompt, self._group([*group])) for prompt, group in prompts]

    def _group(self, group: list[LoggedResponse]) -> list[dict[str, Any]]:
        scores = [_scores(response) for response in group]
        styles: list[list[str]] = [[] for _ in group]
        for k, (name, (low, high)) in enumerate(self.ranges.items()):
            values = np.array([own.get(name, np.nan) for own in scores], float)
            for rank, i in enumerate(np.argsort(-values, kind="stable")):  # NaN comes last
                styles[i].append(f"--rank{k}:{rank}")
                if np.isfinite(values[i]):
                    styles[i].append(f"--shade{k}:{(values[i] - low) / (high - low or 1):.2f}")
        return [
            {
                "line": response.line,
                "is_given": response.is_given,
                "scores": own,
                "style": ";".join(style),
                "html": response.tokens and _tokens(response.tokens, self._most, self.scales),
            }
            for response, own, style in zip(group, scores, styles, strict=True)
        ]
