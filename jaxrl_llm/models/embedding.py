"""Look tokens up in an embedding that is spread over the mesh, without moving the embedding."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as Spec

from jaxrl_llm.models import layout


def look_up(table: Array, tokens: Array, gathered: bool = False) -> Array:
    """The rows of `table` `[vocabulary, width]` for `tokens` `[rows, N]`.

    The mesh's tensor axis splits the table's vocabulary, and its fsdp axis splits the width. Each
    device looks the tokens up in its own shard, and only the results are sent between devices. With
    plain indexing, the compiler would gather the whole table and its gradient. Set `gathered` if
    the table has already been gathered along fsdp.
    """
    sizes = layout.sizes()
    is_split = not gathered and sizes.get("fsdp", 1) > 1
    if not (is_split or sizes.get("tensor", 1) > 1) or len(tokens) % layout.batch_shards(sizes):
        return _rows(table, tokens)

    def on_device(table: Array, tokens: Array) -> Array:
        if is_split:
            tokens = jax.lax.all_gather(tokens, "fsdp", tiled=True)
        own = tokens - jax.lax.axis_index("tensor") * len(table)
        x = jnp.where(((own >= 0) & (own < len(table)))[..., None], _rows(table, own), 0)
        if is_split:
            x = jax.lax.all_to_all(x, "fsdp", split_axis=0, concat_axis=2, tiled=True)
        return x[None]

    table = jnp.pad(table, ((0, -len(table) % sizes["tensor"]), (0, 0)))
    inputs = Spec("tensor", "fsdp" if is_split else None), layout.ROWS
    parts = layout.on_each_device(on_device, inputs, Spec("tensor", layout.BATCH))(table, tokens)
    return layout.added_up(parts)


@jax.custom_jvp
def _rows(table: Array, tokens: Array) -> Array:
    return table[tokens]


@_rows.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The derivative indexes in float32, so a repeated token's gradients are summed in float32."""
    table, tokens = primals
    return _rows(table, tokens), tangents[0].astype(jnp.float32)[tokens].astype(table.dtype)
