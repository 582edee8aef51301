"""Built-in reward functions, and the signature that your own must have.

A reward function has the same signature as in TRL. It grades a batch of completions, and returns a
list with a number for each, or None for one that it cannot grade. It may be async.

```python
from jaxrl_llm import rewards, tasks


def polite(prompts, completions, **columns):
    return [float("please" in text) for text in completions]


task = tasks.TextTask([{"prompt": "What is 1 + 1?", "answer": "2"}], [rewards.math, polite])
```

Arguments are passed by name, so a function lists only those that it needs. Each list has one entry
for each completion.

| Argument | What it holds |
|-|-|
| `prompts`, `completions` | Texts, or lists of messages if the prompt is a conversation |
| `completion_ids` | Each completion's token ids |
| `finished` | Whether each completion ended by itself, and not at the length limit |
| Any column of the data | That column's value for each completion |
| `trainer_state` | An object with `global_step`, the steps finished so far, and `max_steps` |
| `log_metric` | A function of `(name, value)` that logs the mean of its values |
| `log_count` | A function of `(name, value)` that logs the total of its values |
| `log_extra` | A function of `(column, values)` that records a value for each completion |
| `environments` | In episodes, each one's instance of the environment |

Most built-in rewards grade only the reply. That is the text after the last `</think>`, or all of it
if there is no reasoning trace. A trace that is opened and never closed is not part of the reply. In
a conversation or an episode, the reply is taken from the last message.

If you set `my_reward.by_group = True`, the function grades finished groups while others are still
sampled. It is then called up to five times in a step, and the values that it gives to `log_metric`
are averaged over the calls, weighted by their numbers of responses. Grading that overlaps with
sampling is counted in `sample_seconds`. Grading still waits for the end of sampling if:

- it takes less than 0.2 s, or less than 5 s when the run is on a CPU;
- the run is a sweep;
- the reward is a local judge or a reward model in JAX, which need the device themselves;
- the reward is any reward model, and the run has several processes.
"""

from jaxrl_llm.rewards.form import (
    answer_format,
    brevity,
    reference_length,
    think_answer_format,
    think_format,
)
from jaxrl_llm.rewards.japanese import jreadability
from jaxrl_llm.rewards.judges import Judge, pairwise, rubric
from jaxrl_llm.rewards.learned import reward_model
from jaxrl_llm.rewards.maths import finished_math, marked_math, math, signed_math
from jaxrl_llm.rewards.translation import bleu, readability, wrong_language

__all__ = [
    "Judge",
    "answer_format",
    "bleu",
    "brevity",
    "finished_math",
    "jreadability",
    "marked_math",
    "math",
    "pairwise",
    "readability",
    "reference_length",
    "reward_model",
    "rubric",
    "signed_math",
    "think_answer_format",
    "think_format",
    "wrong_language",
]
