"""The kernels of a GPU and of a TPU. Each is imported only when it is asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from jaxrl_llm.models import grouped
from jaxrl_llm.models.cache import Cache
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.segments import Segments

# The GPU's kernels for decoding and for experts run on Pallas's Triton back end. JAX 0.12.0 removed
# its paged attention, and 0.12.2 the back end itself.
HAS_TRITON = jax.__version_info__ < (0, 12)


def packed_kernel(platform: str, longest: int) -> Callable[[Array, Array, Array, Segments], Array]:
    if platform == "tpu":
        from jaxrl_llm.models.kernels import splash

        return splash.attention
    from jaxrl_llm.models.kernels import cudnn

    return partial(cudnn.attention, longest=longest)


def decoding_kernel(platform: str, config: Config, dtype: Any) -> Cache:
    from jaxrl_llm.models.kernels.paged import PagedCache

    return PagedCache(config, dtype, platform)


def products_kernel(platform: str) -> grouped.Products:
    if platform == "tpu":
        from jaxrl_llm.models.kernels import megablox

        return megablox.PRODUCTS
    from jaxrl_llm.models.kernels import triton_products

    return triton_products.PRODUCTS
