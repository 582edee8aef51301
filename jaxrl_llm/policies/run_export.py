"""Export a run straight from its files, so that the model need not fit in memory.

Each shard of 1 GB is written as soon as it is full. At any time the export holds one shard, the
embedding, and as many layers of one parameter as fit in an eighth of the free memory. A parameter
that is larger than that may be read several times.
"""

import jax

from jaxrl_llm.errors import require
from jaxrl_llm.models import layout, lora
from jaxrl_llm.policies import export, loading, origins
from jaxrl_llm.storage.paths import Place
from jaxrl_llm.text.tokenizer import Tokenizer


def export_run(run: str, out: Place, adapter: bool, dtype: str) -> Tokenizer:
    """As `language_model(run).export(out)`. Returns the tokenizer, which has the stop strings."""
    settings = origins.run_settings(run) or {}
    require(settings, f"{run} is not a run's folder. Give the --out of train.")
    export.check_target(out)
    folder = loading.settings_folder(run)
    config, tokenizer = loading.read_config(folder), Tokenizer(folder, settings.get("stop", ()))
    origin, adapters = origins.find(run, config), None
    if origin.expected:
        origin.require_unchanged(run, origins.stored_digest(origin, config))
    if origin.adapters:
        saved, rank, alpha = origin.adapters
        shapes = layout.placed_shapes(jax.eval_shape(lambda: lora.init(config, rank, 0)), None)
        adapters = export.Adapters(saved.restore({"params": shapes})["params"], alpha, origin.name)
    require(adapters or not adapter, f"{run} has no LoRA adapters to export.")
    read = origins.reader(origin, config)
    export.write(out, tokenizer, config, read, adapters, adapter, dtype, tokenizer.stop_ids)
    return tokenizer
