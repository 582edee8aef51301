"""One kernel's errors against plain JAX, and its times. A CPU interprets it, at small sizes."""

import contextlib
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.models import Config, grouped
from jaxrl_llm.models.cache import Room, Rows
from jaxrl_llm.models.kernels import catalogue, choice, interpreter, trials
from jaxrl_llm.models.kernels.catalogue import Decoding, Grouped, Kernel, Packed, Use
from jaxrl_llm.sampling.room import reserved

Findings = dict[str, Any]
KERNELS = {kernel.name: kernel for kernel in catalogue.KERNELS}
_PROMPT, _GROUP = 256, 16


def names(platform: str, timed: bool) -> list[str]:
    """The kernels to check or to time. A CPU checks those of both platforms, and times a GPU's."""
    platforms = [platform]
    if platform == "cpu":
        platforms = ["gpu"] if timed else ["gpu", "tpu"]
    own = [x for x in catalogue.KERNELS if x.platform in platforms]
    return [x.name for x in own if not (timed and x.work is Packed)]


def replaced() -> dict[str, str]:
    """The name of each kernel that would replace a Triton one, with the name of that."""
    gpu = [x for x in catalogue.KERNELS if x.platform == "gpu"]
    old = {x.work: x.name for x in gpu if "triton" in x.name.lower()}
    return {x.name: old[x.work] for x in gpu if old.get(x.work, x.name) != x.name}


def wrong_cases(errors: dict[str, float | str]) -> list[str]:
    return [
        f"{case}: {x}" for case, x in errors.items() if isinstance(x, str) or x > trials.TOLERANCE
    ]


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _config(**changes: int) -> Config:
    """The widths of Qwen3-30B-A3B."""
    sizes = {"width": 2048, "mlp_width": 768, "heads": 32, "kv_heads": 4, "head_dim": 128}
    sizes |= {"experts": 128, "active_experts": 8} | changes
    if _on_cpu():
        sizes |= {"width": 256, "mlp_width": 128, "heads": 2, "kv_heads": 1}
        sizes |= {"experts": 4, "active_experts": 2}
    return Config(vocab_size=1, layers=1, context=1, **sizes)


def _cases(work: type) -> dict[str, Use]:
    """The uses to try. Each trial adds its own extremes, such as NaNs and very low scores."""
    if work is Grouped:
        return {"few rows": Grouped(_config(), 2), "many rows": Grouped(_config(), 256)}
    length, window = (160, 64) if _on_cpu() else (3072, 512)
    size = reserved(2, 32, 4, length, 2) if _on_cpu() else Room.of(4, _PROMPT, 32, length, 8)
    size = length if work is Packed else size
    wide = _config(heads=8, kv_heads=2, head_dim=256)  # as in Qwen3.5 and Gemma 3
    return {
        "heads of 128": work(_config(), size, None),
        "heads of 256": work(wide, size, None),
        "a window": work(wide, size, window),
    }


def interpreted_on_cpu() -> contextlib.AbstractContextManager[None]:
    return interpreter.interpreted() if _on_cpu() else contextlib.nullcontext()


def _suits(kernel: Kernel, use: Use) -> bool:
    if not _on_cpu() and choice.available(jax.devices()[0], "bfloat16") == "plain":
        return False
    return kernel.fits(use, catalogue.chip(kernel.platform))


def _attempt(measure: Callable[[], float]) -> float | str:
    """The number, or why there is none. The other cases are still worth trying."""
    try:
        found = measure()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.500}"
    return found if np.isfinite(found) else str(found)


def errors(name: str) -> Iterator[Findings]:
    kernel, found = KERNELS[name], {}
    with interpreted_on_cpu():
        cases = _cases(kernel.work)
        unsuited = [case for case, use in cases.items() if not _suits(kernel, use)]
        yield {"interpreted": _on_cpu(), "does_not_suit": unsuited}
        for case, use in cases.items():
            if case not in unsuited:
                found[case] = _attempt(partial(trials.error, kernel, use))
                yield {"errors": found}
    yield {"passed": not wrong_cases(found)}


def _microseconds(call: Callable[[Any, Any], Any], state: Any, inputs: Any, calls: int) -> float:
    """The time of `state = call(state, inputs)` in a compiled loop."""

    def repeated(state: Any, inputs: Any) -> Any:
        def once(_: Any, state: Any) -> Any:
            # The barrier keeps the compiler from moving any of the work out of the loop.
            return call(*jax.lax.optimization_barrier((state, inputs)))

        # Several calls are launched at once, or a quick kernel would wait for the host.
        return jax.lax.fori_loop(0, calls, once, state, unroll=5)

    program = jax.jit(repeated, donate_argnums=0)

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(program(state, inputs))

    run()  # which compiles
    return 1e6 * statistics.median(timeit.repeat(run, number=1, repeat=5)) / calls


def _noise(*shape: int) -> jax.Array:
    """Repeats of a short random sequence, which take no time to draw."""
    short = jnp.asarray(np.random.default_rng(0).standard_normal(2**14 + 1), jnp.bfloat16)
    return jax.jit(lambda x: jnp.resize(x, shape))(short)


def _time_decoding(kernel: Kernel, use: Decoding) -> float:
    """One layer's step, with every row at its last token. Each group shares its prompt."""
    c, room, cache = use.config, use.room, kernel.make(use, jnp.bfloat16)
    row = np.arange(room.slots, dtype=np.int32)
    same = partial(np.full_like, row)
    rows = Rows(row >= 0, row, same(room.length - 1), row // room.group, same(room.prompt_length))
    plan = jax.jit(lambda rows: cache.plan(rows, room)[0])(rows)
    memory = jax.tree.map(lambda x: _noise(*x.shape), jax.eval_shape(partial(cache.empty, room)))
    k = _noise(room.slots, c.kv_heads, c.head_dim)
    q = _noise(room.slots, c.kv_heads, c.heads // c.kv_heads, c.head_dim) * c.head_dim**-0.5
    return _microseconds(
        lambda state, inputs: cache.step(state[1], *inputs),
        (jnp.zeros_like(q), memory),
        (plan, q, k, k),
        2 if _on_cpu() else 50,
    )


def _time_experts(kernel: Kernel, use: Grouped, tokens: int, gradients: bool) -> float:
    """One grouped product for tokens that choose their experts at random."""
    c, products = use.config, kernel.make(use, jnp.bfloat16)
    rows = tokens * c.active_experts
    sizes = np.int32(np.random.default_rng(0).multinomial(rows, [1 / c.experts] * c.experts))
    inputs = _noise(rows, c.width), _noise(c.experts, c.mlp_width, c.width), jnp.asarray(sizes)

    def call(_: Any, inputs: Any) -> Any:
        x, weights, sizes = inputs
        out, backward = jax.vjp(lambda *y: grouped.product(products, *y, sizes), x, weights)
        return (out, backward(out)) if gradients else out

    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(call, None, inputs))
    return _microseconds(call, state, inputs, 2 if _on_cpu() else 50)


def _timings(kernel: Kernel) -> Iterator[tuple[str, Use, Callable[[], float]]]:
    """Each size's name, its use, and the function that times it."""
    few, many = ((2, 4), (48, 96)) if _on_cpu() else ((32, 256), (1024, 24_576))
    if (
        kernel.work is Grouped
    ):  # decoding has a token for each row, and an update also has gradients
        c = _config()
        for tokens in (*few, *many):
            use = Grouped(c, max(1, tokens * c.active_experts // c.experts))
            size = f"{tokens} tokens, with gradients" if tokens in many else f"{tokens} rows"
            yield size, use, partial(_time_experts, kernel, use, tokens, tokens in many)
        return
    c = _config(heads=12, kv_heads=2)  # those of Qwen2.5-1.5B
    prompt, group = (16, 2) if _on_cpu() else (_PROMPT, _GROUP)
    for rows in few:
        for tokens in many:
            use = Decoding(c, reserved(rows // group, prompt, rows, tokens - prompt, group), None)
            yield f"{rows} rows of {tokens} tokens", use, partial(_time_decoding, kernel, use)


def times(name: str) -> Iterator[Findings]:
    """It also has a trial, so that `fast` can give its verdict on a machine of its own."""
    kernel, found, failed = KERNELS[name], {}, {}
    with interpreted_on_cpu():
        timings = list(_timings(kernel))
        if not all(_suits(kernel, use) for _, use, _ in timings):
            yield {"passed": True, "suits": False}
            return
        size, use, _ = timings[-1]
        trial = {size: _attempt(partial(trials.error, kernel, use))}
        yield {"interpreted": _on_cpu(), "errors": trial}
        for size, _, measure in timings:
            result = _attempt(measure)
            (failed if isinstance(result, str) else found)[size] = result
            yield {"microseconds": found} | ({"not_timed": failed} if failed else {})
    yield {"passed": not (failed or wrong_cases(trial)), "timed_all": not failed}
