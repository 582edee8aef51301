"""The tokens of a run's samples: their files, the table that loads them, and the page's colours."""

import json
import re

import numpy as np
import pytest
from reports import MARKUP, PIECES, Page, group, log, make, response

from jaxrl_llm import InputError, report
from jaxrl_llm.run.folder import Folder
from jaxrl_llm.storage import token_files
from jaxrl_llm.storage.outputs import held


@pytest.mark.parametrize("lag", [0, 1, 2])
def test_the_table_has_the_arrays_that_were_logged(tmp_path, lag):
    table = report.samples(log(tmp_path, range(1, 5), lag))
    assert table.step.tolist() == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]
    for row in table.itertuples():
        line, tokens, advantage = group(row.step)[row.response]
        assert (row.prompt, row.completion) == (line["prompt"], line["completion"])
        for name in ("ids", "trained", "logp", "entropy", "pieces"):
            np.testing.assert_array_equal(getattr(row, name).tolist(), tokens[name])
        known = advantage if row.step + lag <= 4 else np.nan * advantage
        np.testing.assert_array_equal(row.advantage, known, strict=True)
    np.testing.assert_array_equal(report.samples(tmp_path, 2).advantage[0], group(2)[0][2])
    assert report.samples(tmp_path, -1).step.tolist() == [4, 4, 4]


def test_scores_are_columns_also_with_a_row_for_each_token(tmp_path):
    more = {"monitors": {"m": 0.5}, "inputs": {"expert": True}, "given": True, "logp": "mine"}
    lines = [
        response(1, 0, rewards={"a": 1, "b": 2}, **more),
        response(1, 1, ["x", "\ud800"], rewards={"a": None, "b": None}),
    ]
    table = report.samples(log(tmp_path, [1], group=lambda _: lines))
    np.testing.assert_array_equal(
        table[["reward", "reward/b", "monitor/m", "input/expert"]], [[3, 2, 0.5, 1], [np.nan] * 4]
    )
    assert table["extra/logp"][0] == "mine"
    assert table.completion[1] == "x\ud800"
    tokens = report.samples(tmp_path, by_token=True)
    assert tokens.piece.tolist() == [*PIECES, "x", "\ud800"]
    assert tokens.position.tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert tokens.given.tolist() == [True] * 6 + [False] * 2
    assert tokens.logp.dtype == np.float32
    np.testing.assert_array_equal(tokens.logp[tokens["monitor/m"] > 0], lines[0][1]["logp"])


def test_a_resumed_run_has_the_files_of_an_unbroken_one(tmp_path):
    whole = log(tmp_path / "whole", range(1, 4), lag=1)
    broken = log(tmp_path / "broken", range(1, 3), lag=1)
    log(broken, range(3, 12), lag=1, group=lambda step: group(step + 100))  # lost with a kill
    (broken / "tokens/.3.npz.partial").write_bytes(b"PK")
    log(broken, [3], lag=1, resumed_at=2)
    one, other = ({x.name: x.read_bytes() for x in run.glob("tokens/*")} for run in (whole, broken))
    assert sorted(other) == ["1.npz", "2.npz", "3.npz"]
    assert one == other


def test_a_run_that_starts_again_sets_its_tokens_aside(tmp_path):
    with held(log(tmp_path, [1]), "run") as output:
        aside = Folder(output).set_aside()
    assert len(token_files.read(aside, 1).tokens) == 3
    assert token_files.read(tmp_path, 1) is None


def test_steps_without_tokens_still_have_their_text(tmp_path):
    log(tmp_path, [1, 2, 3], group=lambda step: [response(step, 0, ["te", f"xt{step}"])])
    (tmp_path / "tokens/1.npz").unlink()  # as if an earlier release had run it
    table = report.samples(tmp_path)
    assert table.completion.tolist() == ["text1", "text2", "text3"]
    assert table.ids.map(len).tolist() == [0, 2, 2]
    assert len(report.samples(tmp_path, 1, by_token=True)) == 0
    for damaged in b"", (tmp_path / "tokens/3.npz").read_bytes()[:-100]:
        (tmp_path / "tokens/2.npz").write_bytes(damaged)
        with pytest.raises(InputError, match=r"2\.npz is damaged"):
            report.samples(tmp_path)
    assert re.findall(r"te ?xt\d", Page(tmp_path).text) == ["text1", "text2", "te xt3"]


def test_a_step_that_is_not_there_is_named(tmp_path):
    run = log(tmp_path / "run", [1, 2])
    for folder, step, message in (
        (run, 3, "no samples of step 3. Give a step from 1 to 2"),
        (run, "1", "whole number"),
        (make(tmp_path / "bandit", {"reward": 1}), None, "has logged no samples"),
        (tmp_path, None, "not a run folder"),
    ):
        with pytest.raises(InputError, match=message):
            report.samples(folder, step)


def tokens_on(page):
    return [attrs for tag, attrs in page.tags if tag == "i"]


def test_a_token_has_the_shade_that_the_legend_gives_its_value(tmp_path):
    lines = [response(1, 0, ["x"] * 300)]
    page = Page(log(tmp_path, [1], group=lambda _: lines))
    shown, (_, tokens, advantage) = tokens_on(page), lines[0]
    assert shown.pop(1) == {"class": "context", "title": f"#1, id {tokens['ids'][1]}"}
    named = {"log-prob": tokens["logp"], "entropy": tokens["entropy"], "advantage": advantage}
    for title, values in named.items():
        ticks = re.findall(rf'class="level {title[0]}\d"><span>(.*?)<', page.source)
        edges = [-np.inf, *map(float, ticks), np.inf]
        for attrs, value in zip(shown, np.delete(values, 1), strict=True):
            level = int(re.search(rf"\b{title[0]}(\d)", attrs["class"])[1])
            assert edges[level] <= value < edges[level + 1]
            said = re.search(f"{title} ([^,]*)", attrs["title"])[1]
            assert float(said) == pytest.approx(value, rel=1e-5)


def test_responses_are_ranked_by_each_score_and_come_before_the_speed(tmp_path):
    monitors = [0.25, None, 1.25]
    lines = [response(1, i, monitors={"m": x}, given=i == 1) for i, x in enumerate(monitors)]
    log(tmp_path, [1], group=lambda _: lines)
    speed = {"step": 1, "step_seconds": 2, "usage/cache_read": 3, "variable/x": 4}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(speed) + "\n")
    page = Page(tmp_path)
    assert re.findall(r'id="score\d".*?<bdi>(.*?)<', page.source) == [
        "reward/r",
        "monitor/m",
        "tokens",
    ]
    styles = [attrs["style"] for _, attrs in page.tags if attrs.get("class") == "sample"]
    assert [re.findall(r"(?:rank|shade)1:([\d.]+)", x) for x in styles] == [
        ["0", "1.00"],
        ["2"],
        ["1", "0.00"],
    ]
    assert page.text.count("given") == page.text.count("given reward/r 1 monitor/m missing") == 1
    assert re.search("variable/x.*Completions.*Speed.*step_seconds.*usage/cache_read", page.text)


@pytest.mark.parametrize("length", [1, 30_000])
def test_tokens_stay_text_and_keep_their_spaces(tmp_path, length):
    pieces = [*[MARKUP] * length, " <", "/i>", "\n\n", "\t", "&amp;", "\r", "\x1b", "\u202e"]
    lines = [response(1, 0, pieces, monitors={MARKUP: 1}, inputs={MARKUP: 2})]
    page = Page(log(tmp_path, [1], group=lambda _: lines))
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert f"{MARKUP} </i>\n\n\t&amp;␍␛\ufffd" in "".join(page.texts)
    assert f"monitor/{MARKUP} 1 input/{MARKUP} 2" in page.text


def test_long_responses_make_a_bounded_page_and_short_ones_stay_whole(tmp_path):
    def lengths(step):
        return [response(step, i, [" word"] * n) for i, n in enumerate([900, 8000, 8000])]

    page = Page(log(tmp_path, range(1, 8), group=lengths))
    assert len(page.source) < 3_000_000
    assert 23_900 < len(tokens_on(page)) <= 24_000
    assert page.source.count("tokens are not coloured") == page.source.count('"#7999,') == 12
    assert page.source.count('"#450,') == 18
