"""MO-GRPO's reacher: one arm, four targets, and at best 1.76 in all for each step."""

from mo_bandit import RIVALS
from study import Study, compare, curves, run

from jaxrl_llm import tasks


def main(study: Study) -> None:
    learning, gaps = study.panels(2)
    task, options = tasks.reacher(), {"steps": 300, "prompts": 1}
    rates = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)
    results = study.tuned(RIVALS, task.policy(), task, metric="reward", rates=rates, **options)
    curves(learning, results, "reward")
    compare(results, "reward", gaps)
    compare(results, "monitor/worst_target")


if __name__ == "__main__":
    run(main)
