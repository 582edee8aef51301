"""The batch on which losses are compared with the numbers that TRL and verl gave for it."""

import jax
import numpy as np
from tiny import assert_close


def by_token(*rows):
    """Four responses as `[2, 2, 4]`. NaN pads them, and must reach no result."""
    return np.float32([[*row, *[np.nan] * (4 - len(row))] for row in rows]).reshape(2, 2, 4)


OLD = by_token([-1.2, -0.8, -2.5, -1], [-1.6, -3.1, -0.9], [-2, -1.1], [-1.4, -4, -1.8])
LOGP = OLD + by_token([0.1, 0.6, -0.7, -0.15], [-0.55, 0.05, 0.5], [0.3, -0.1], [0.15, -0.3, -0.45])
LOG_RHO = by_token([0.2, -0.9, 1, 0.1], [1.7, 0.3, -0.2], [-0.5, -0.4], [-0.1, 0.6, 0.4])
MASK = ~np.isnan(OLD)
BATCH = {
    "mask": MASK,
    "old_logp": OLD,
    "sampler_logp": OLD - LOG_RHO,
    "ref_logp": OLD
    + by_token([0.3, -0.2, 0.8, -0.6], [0.1, -1, 0.4], [-0.3, 0.5], [0.7, 0.2, -0.8]),
    "old_entropy": by_token([0.9, 0.2, 1.7, 0.4], [1.3, 2.1, 0.1], [0.6, 1.1], [0.3, 1.9, 0.8]),
    "advantages": np.float32([[1.5, -0.5], [0.75, -1.25]]),
}


def assert_loss(loss, value, gradient, logp=LOGP, **more):
    """`gradient` lists the unmasked tokens'."""
    got, slopes = jax.jit(jax.value_and_grad(lambda x: loss(logp=x, **BATCH | more)))(logp)
    wanted = np.zeros(MASK.shape)
    wanted[MASK] = np.array(gradient.split(), float)
    assert_close((got, slopes), (value, wanted), 1e-6)
