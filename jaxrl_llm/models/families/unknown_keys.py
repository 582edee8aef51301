"""Refuse a `config.json` that asks for something which the decoder does not compute."""

from collections.abc import Mapping
from typing import Any

from jaxrl_llm.errors import InputError, require

# Unsupported features, by the key that turns each on. A value of None, false or 0 is accepted.
_FEATURES = {
    "mlp_bias": "biases in the MLP",
    "mlp_only_layers": "layers without experts",
    "quantization_config": "quantised weights",
    "configuration_files": "a config for each version of transformers",
    "attn_logit_softcapping": "a soft cap on attention's scores",
    "final_logit_softcapping": "a soft cap on its logits",
    "use_bidirectional_attention": "attention that is not causal",
    "clip_qkv": "clipped queries, keys and values",
    "alibi": "ALiBi positions",
}
# Unsupported scale factors. A value of None or 1 changes nothing, and is accepted.
_FACTORS = (
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier"),
    *("logit_scale", "logits_scaling"),
)
_CHANGE_NO_LOGIT = {
    *("model_type", "architectures", "transformers_version", "dtype", "torch_dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "pretraining_tp"),
    *("initializer_range", "attention_dropout"),  # there is no dropout here
}
# Notes that other tools leave in a config, as in SmolLM2's. Asking transformers about a key imports
# torch, which takes seconds.
_NOTES = {"_name_or_path", "is_llama_config", "transformers.js_config"}


def refuse_features(config: Mapping[str, Any]) -> None:
    """Refuse the features of other architectures, such as soft caps, in any family's config."""
    used = {key: feature for key, feature in _FEATURES.items() if config.get(key)}
    used |= {key: "a scale of its own" for key in _FACTORS if config.get(key) not in (None, 1)}
    if config.get("is_causal") is False:
        used["is_causal"] = _FEATURES["use_bidirectional_attention"]
    if used:
        key, feature = next(iter(used.items()))
        raise InputError(
            f"This model has {feature} ({key}), which is not supported. Use one without."
        )


def undeclared(model_type: str, unread: Mapping[str, Any]) -> set[str]:
    """The `unread` keys that transformers' config class for `model_type` does not declare."""
    keys = unread.keys() - _CHANGE_NO_LOGIT - {"_name_or_path", "mlp_bias"}  # the bias is off
    if keys <= {*_NOTES, "rope_interleaved"}:
        return keys
    from transformers import CONFIG_MAPPING

    return keys - CONFIG_MAPPING[model_type]().to_dict().keys()


def refuse_unread(model_type: str, unread: Mapping[str, Any]) -> None:
    """Refuse a key that the family did not read, if transformers would act on it.

    It would if its config class for `model_type` declares the key, and the value is not the
    default. An option that a later transformers adds is therefore refused, and not silently
    ignored.
    """
    keys = unread.keys() - _CHANGE_NO_LOGIT - _FEATURES.keys() - _NOTES
    if not unread.get("rope_interleaved"):  # which SmolLM2 also notes
        keys.discard("rope_interleaved")
    if not keys:
        return
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    defaults = CONFIG_MAPPING[model_type]().to_dict()
    for key in sorted((keys & defaults.keys()) - PreTrainedConfig().to_dict().keys()):
        require(
            unread[key] == defaults[key],
            f"config.json sets {key} to {unread[key]!r}, which is not supported. If the model "
            f"works with the default, {defaults[key]!r}, remove that key.",
        )
