"""MO-GRPO's reacher: one arm, four targets, and at best 1.76 in all for each step."""

from mo_bandit import RIVALS, SET_UP
from study import Study, compare, curves, run, shown

from jaxrl_llm import tasks


def main(study: Study) -> None:
    learning, gaps = study.panels(2)
    task, options = tasks.reacher(), {"steps": 150, **SET_UP}
    rates = (3e-3, 1e-2, 3e-2, 0.1, 0.3)
    results = study.tuned(RIVALS, task.policy(), task, metric="reward", rates=rates, **options)
    curves(learning, results, "reward")
    compare(results, "reward", gaps)
    compare(results, "monitor/worst_target")
    for name, data in results.items():
        print(f"{name}: mean over the whole run {shown(data['reward'].mean('step'))}")


if __name__ == "__main__":
    run(main)
