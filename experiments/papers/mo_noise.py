"""What does a nearly constant, noisy reward do to methods that normalise each reward?"""

import jax
import jax.numpy as jnp
from jax import Array
from study import HELD_OUT, Study, compare, curves, run, shown, tuned

from jaxrl_llm import Rollout, methods, tasks
from jaxrl_llm.tasks.toys.questions import Questions


class WithNoise(Questions, kw_only=True):
    def rewards(self, rollout: Rollout, key: Array) -> Array:
        right = super().rewards(rollout, key)
        return jnp.stack([right, 0.5 + 0.001 * jax.random.normal(key, right.shape)], -1)


def main(study: Study) -> None:
    learning, pull, gaps = study.panels(3)
    plain = tasks.questions(256, held_out=256)
    task = WithNoise(**vars(plain) | {"reward_names": ("accuracy", "noise")})
    rivals = {
        "grpo": methods.grpo(kl_coef=0, ddof=0),
        "mo-grpo": methods.mo_grpo(kl_coef=0),
        "mo-grpo, weights 1, 0.1": methods.mo_grpo(kl_coef=0, weights=[1, 0.1]),
        "gdpo": methods.gdpo(kl_coef=0),
        "bnpo": methods.bnpo(warmup_steps=0),
        "dr-grpo": methods.dr_grpo(),
    }
    results = tuned(study, study.first(2, rivals), task.policy(), task, steps=100, prompts=8)
    curves(learning, results, HELD_OUT)
    curves(pull, results, "objective/noise/correlation")
    compare(results, axes=gaps)
    for name, data in results.items():
        start = data["objective/noise/correlation"].isel(step=0)
        print(f"{name}: the noise's correlation with A starts at {shown(start)}")


if __name__ == "__main__":
    run(main)
