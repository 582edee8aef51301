"""What a run keeps in memory."""

import tracemalloc

import numpy as np

from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.run_record import RunRecord


def test_a_step_costs_little_more_memory_than_its_numbers():
    record, names = RunRecord(None, None, {}, Progress(False)), ["loss", *"abcdefghi"]
    tracemalloc.start()
    for step in range(1000):
        record.add_steps({x: np.full(32, step)[:1] for x in names + ["late"] * (step >= 100)}, {})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1000 * 1000  # a kilobyte for each step, where separate arrays would take five
    assert record.metrics()["a"].tolist() == list(range(1000))
    assert np.isnan(record.metrics()["late"]).tolist() == [step < 100 for step in range(1000)]
