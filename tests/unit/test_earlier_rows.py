"""A stored run gets back the turns that its release read, where today's would be others."""

import pytest
from written import anything, bot, turn, user

from jaxrl_llm import tasks
from jaxrl_llm.run import earlier_rows
from jaxrl_llm.run.progress import Progress

TWO_MESSAGES = [user("Time?"), bot("I will look."), bot("Noon.")]
WEIGHTLESS = [turn("human", "2 + 2?"), turn("gpt", "4"), turn("human", "Sure?")]
WEIGHTLESS += [turn("gpt", "5") | {"loss_weight": 0}]
TASKS = {
    "29018582e3658e03": lambda save: tasks.from_file(save([{"messages": TWO_MESSAGES}])),
    "eec14959922519a1": lambda save: tasks.from_file(save([{"conversations": WEIGHTLESS}])),
    "c187801a44612409": lambda save: tasks.TextTask(
        [{"prompt": [*TWO_MESSAGES, user("Sure?")]}], [anything]
    ),
}
"""Each task under the hash of its rows that the release ffd7290 recorded."""


@pytest.mark.parametrize("digest", TASKS)
def test_a_stored_run_resumes_with_the_turns_that_it_had(save, digest):
    task = TASKS[digest](save)
    assert task.describe()["data"] != digest
    restored = earlier_rows.restored(task, {"data": digest}, Progress(False))
    assert restored.describe()["data"] == digest
    assert earlier_rows.restored(task, {"data": "other"}, Progress(False)) is task
