"""The training step, as pure functions. A rollout goes through these files in order.

1. `order.py` chooses prompts and `responding.py` samples responses, perhaps at the requests of a
   method's own function (`collecting.py`). `learner.py` lists the stages that follow.
2. `experience.py` selects the graded groups to train on.
3. `inputs.py` scores them under the reference and the teacher, if the method asks for that.
4. `update.py` computes the advantages and sets up the policy's loss.
5. `descent.py` takes an optimiser step on each minibatch.
6. `micro_batches.py` runs the network on as much of a minibatch as fits in memory.

Most functions here take a `Setup` (`setup.py`), which holds what stays the same during a run, and a
`State` (`state.py`), which holds what changes. docs/architecture.md has the whole path.
"""
