"""For how many steps do two forks with one seed go on drawing the same responses?

The parent is the quick start after 10 steps. For each seed, one fork keeps its learning rate and
one doubles it. Forks with different seeds show what a comparison is like without the pairing.
"""

import dataclasses
import itertools
import tempfile

import numpy as np
import tyro

from jaxrl_llm import policies, tasks, train

RATE, FORK_AT = 1e-5, 10


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", seeds: int = 3, steps: int = 12):
    written = []

    def keep(completions):
        written.extend(completions)
        return [0.0] * len(completions)

    keep.by_group = False  # so that it gets each step's responses at once, and in order
    policy = policies.language_model(model, max_new_tokens=16)
    task = dataclasses.replace(tasks.arithmetic(), monitors=[keep], held_out=())
    texts, rewards = {}, {}
    with tempfile.TemporaryDirectory() as parent:
        train("grpo", policy, task, steps=FORK_AT, lr=RATE, out=parent, progress=False)
        for seed, times in itertools.product(range(seeds), (1, 2)):
            written.clear()
            options = {"fork": parent, "seed": seed, "lr": times * RATE, "progress": False}
            run = train("grpo", policy, task, steps=FORK_AT + steps, **options)
            texts[seed, times] = np.reshape(written, (steps, -1))
            rewards[seed, times] = run.metrics["reward"][FORK_AT:]

    same = np.mean([texts[seed, 1] == texts[seed, 2] for seed in range(seeds)], (0, 2))
    print("Share of equal responses at each step after the fork:", np.round(same, 2).tolist())
    paired = np.array([rewards[seed, 2] - rewards[seed, 1] for seed in range(seeds)])
    pairs = itertools.permutations(range(seeds), 2)
    unpaired = np.array([rewards[a, 2] - rewards[b, 1] for a, b in pairs])
    for first in range(0, steps, 4):
        spread = (np.sqrt(np.mean(x[:, first : first + 4] ** 2)) for x in (paired, unpaired))
        print(
            "Steps {} to {}: a step's gap in reward has a root mean square of {:.3f} with one "
            "seed, and {:.3f} with two.".format(first + 1, min(first + 4, steps), *spread)
        )


if __name__ == "__main__":
    tyro.cli(main)
