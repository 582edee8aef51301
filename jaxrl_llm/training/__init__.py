"""The training step, the two drivers that repeat it, and the run folder."""
