"""MO-GRPO's bandit: 50 arms, and three rewards of very unequal noise."""

from study import Study, compare, curves, run, shown

from jaxrl_llm import methods, tasks

# They differ in the advantage alone.
RIVALS = {
    "grpo": methods.grpo(kl_coef=0, ddof=0),
    "dr-grpo": methods.dr_grpo(),
    "mo-grpo": methods.mo_grpo(kl_coef=0),
}
# High rates collapse now and then, which a few tuning seeds would miss.
SET_UP = {"prompts": 1, "whole_run": True, "tuning_seeds": 24}


def main(study: Study) -> None:
    learning, gaps = study.panels(2)
    task, metric = tasks.bandit(), "monitor/expected_reward"
    options = {"steps": 5000, "rates": (3e-4, 1e-3, 3e-3, 1e-2, 3e-2), **SET_UP}
    results = study.tuned(RIVALS, task.policy(), task, metric=metric, **options)
    curves(learning, results, metric)
    compare(results, metric, gaps)
    learning.axhline(2.9 * task.means.max(), color="grey", linestyle=":")
    print(f"The best arm gives {2.9 * task.means.max():.3f}.")
    for name, data in results.items():
        print(f"{name}: mean over the whole run {shown(data[metric].mean('step'))}")


if __name__ == "__main__":
    run(main)
