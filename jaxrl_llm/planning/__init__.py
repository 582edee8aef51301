"""Whether a run fits a TPU slice, found by compiling it for one that is not there."""
