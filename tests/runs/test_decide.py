"""`tune` and `decide`: on made-up results, where the answer is known, and on a tiny task."""

import dataclasses
from types import SimpleNamespace

import decisions
import numpy as np
import pytest
import tiny
from scipy import stats

from jaxrl_llm import InputError, Runs, Tuning, compare, decide, methods
from jaxrl_llm.cli import main
from jaxrl_llm.evaluation.runs import build
from jaxrl_llm.evaluation.sequential import Rule
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.storage.lanes import each_lane, read_index
from jaxrl_llm.sweeps.decide import carry_out
from jaxrl_llm.sweeps.grid import Grid


def made_up(grid, reward, rule=None):
    """The results of a grid whose lane at `place` earns `reward(**place)`."""
    places = [lane.place for group in grid.programs() for lane in group.lanes]
    arrays = {
        "reward": np.array([[reward(**x)] for x in places]),
        "diverged": np.zeros(len(places)),
    }
    return build(places, arrays, {"rule": dataclasses.asdict(rule)} if rule else {})


def decided(results, margin=None):
    """What `decide` makes of results `[methods, fresh seeds]`."""

    def train(grid, out, rule):
        return made_up(grid, lambda method, seed: results[int(method), seed - 1000], rule)

    job = SimpleNamespace(out=None, progress=Progress(False))
    grid = Grid.checked({str(i): methods.rloo() for i in range(len(results))}, None, 1, {})
    return carry_out(SimpleNamespace(job=job, train=train), grid, None, margin, results.shape[1])


@pytest.mark.parametrize("count", [2, 3])
def test_it_stops_where_the_simulated_rule_does_and_with_its_verdict(count):
    results = decisions.drawn(decisions.two_peaks, 16, 32, gap=0.5, methods=count)
    wanted = decisions.decided(results, Rule(count, margin=0.9))
    found = [decided(results[:, i], margin=0.9) for i in range(16)]
    assert [x.seeds for x in found] == wanted.seeds.tolist()
    assert len({x.seeds for x in found}) > 1
    for i, decision in enumerate(found):
        if pair := decision.comparisons.get(("0", str(count - 1))):
            assert (pair.verdict == "B is higher") == wanted.last_wins[i]


def test_each_way_to_end_has_its_verdict():
    noise = np.random.default_rng(0).normal(size=(3, 20))
    higher = decided(noise + np.array([[0], [9], [1]]))
    assert (higher.winner, higher.seeds, [*higher.comparisons]) == (
        "1",
        8,
        [("0", "1"), ("1", "2")],
    )
    assert str(higher).endswith("Decided after 8 seeds: 1 is best.")
    wanted = stats.ttest_rel(noise[1, :8] + 9, noise[0, :8]).confidence_interval(1 - 0.005 / 3)
    assert higher.comparisons["0", "1"].interval == pytest.approx(tuple(wanted))

    close, spent = decided(noise[:2], margin=5), decided(noise[:2])
    assert (close.winner, close.is_settled, close.seeds) == (None, True, 8)
    assert "Verdict: The gap is smaller than the margin.\nMargin: 5," in str(close)
    assert (spent.winner, spent.is_settled, spent.seeds) == (None, False, 16)
    assert "Verdict: No clear difference." in str(spent)

    def first(count):
        seeds = list(range(1000, 1000 + count))
        return compare(*(spent.runs.sel(method=x, seed=seeds) for x in "01"))

    assert first(15).interval == first(12).interval
    with pytest.raises(InputError, match="needs 8 on each side"):
        first(7)


def test_each_method_gets_its_own_best_values_and_a_warning_at_an_edge():
    axes = {"lr": [0.1, 0.01, 1], "grpo": {"kl_coef": [0, 0.1]}}

    def reward(method, lr, seed, kl_coef=0):
        lucky = 2.5 * (lr == 1) * (1 - 2 * seed)  # one seed's best is not the mean's
        return lucky - kl_coef - abs(np.log10(lr / {"grpo": 0.1, "rloo": 0.001}[method]))

    grid = Grid.checked(["grpo", "rloo"], axes, 2, {})
    tuning = Tuning.of(made_up(grid, reward))
    assert tuning.best == {"grpo": {"lr": 0.1, "kl_coef": 0}, "rloo": {"lr": 0.01}}
    assert tuning.warnings == (
        "The best lr for rloo, 0.01, is at the edge of the grid. A lower one may be better.",
    )
    assert "of 0 everywhere in the grid" in Tuning.of(made_up(grid, lambda **_: 0.0)).warnings[0]
    with pytest.raises(InputError, match="grpo has no finite mean"):
        Tuning.of(made_up(grid, lambda **_: np.nan))


def test_a_decision_goes_on_in_its_folder_and_compare_agrees(tmp_path, capsys):
    def run(rates, **options):
        grid = {"a": {"lr": rates}, "b": {"lr": [0.3]}}
        options = {"steps": 11, "seeds": 2, "max_seeds": 8, "out": tmp_path} | options
        pair = {"a": methods.rloo, "b": methods.rloo}
        return decide(
            pair, tiny.table(), tiny.FirstToken(size=8), grid=grid, max_lanes=4, **options
        )

    def places(folder):
        return [tuple(x.place.values()) for x in each_lane(read_index(folder))]

    slow = run([0.0, 0.01])
    assert (slow.tuning.best["a"], slow.winner, slow.seeds) == ({"lr": 0.01}, "b", 8)
    assert Runs.load(tmp_path / "tuning").axes["seed"] == [0, 1]
    a, b = (slow.runs.sel(method=x).final().values.ravel() for x in "ab")
    stored = compare(f"{tmp_path}:method=a", f"{tmp_path}:method=b")
    assert stored == slow.comparisons["a", "b"]
    assert stored.interval == pytest.approx(tuple(stats.ttest_rel(b, a).confidence_interval(0.995)))
    assert (tmp_path / "verdict.txt").read_text() == f"{slow}\n"
    assert (tmp_path / "best.txt").read_text().startswith("method=b,lr=0.3,seed=100")

    capsys.readouterr()
    equal = run([0.0, 0.01, 0.3], max_seeds=12)  # at which rate the two methods are the same
    assert (equal.winner, equal.seeds, equal.comparisons["a", "b"].difference) == (None, 12, 0)
    said = capsys.readouterr().err.splitlines()
    assert sum(int(x.split()[1]) for x in said if x.startswith("Training")) == 2 + 12 + 4
    assert sorted(places(tmp_path)) == [(x, 0.3, i) for x in "ab" for i in range(1000, 1012)]
    assert places(tmp_path / "earlier-1") == [("a", 0.01, i) for i in range(1000, 1008)]
    assert (tmp_path / "earlier-1/verdict.txt").read_text() == f"{slow}\n"
    assert Runs.load(tmp_path / "earlier-1").final().values.ravel().tolist() == a.tolist()

    with pytest.raises(InputError, match="results that --decide did not make"):
        run([0.3], out=tmp_path / "tuning")
    assert run([0.0, 0.01], out=None).comparisons == slow.comparisons


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("grpo --decide", "two or more methods"),
        ("grpo rloo --decide --margin 0", "must be above 0"),
        ("grpo rloo --decide --max-seeds 5", "from 8 to 512"),
        ("grpo rloo --margin 0.1", "--margin is for --decide"),
    ],
)
def test_what_cannot_be_decided_is_refused_at_once(flags, message, tmp_path, capsys):
    assert main(["sweep", *flags.split(), "--model", "nowhere", "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
