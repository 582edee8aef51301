"""A Hugging Face reward model as a reward function."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.rewards import _extras
from jaxrl_llm.rewards._reading import reply
from jaxrl_llm.rewards.calling import RewardFunction, ignore


def _encode(tokenizer: Any, prompt: Any, text: str) -> Any:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if turns[-1]["role"] == "assistant":  # the completion continues this turn
        text = f"{turns.pop()['content']} {text}"
    options = {"return_tensors": "pt", "verbose": False}
    if not tokenizer.chat_template:
        return tokenizer("\n\n".join(turn["content"] for turn in turns), text or " ", **options)
    turns.append({"role": "assistant", "content": text})
    rendered = tokenizer.apply_chat_template(turns, tokenize=False)
    return tokenizer(rendered, add_special_tokens=False, **options)


def reward_model(model: str | Path, *, device: str = "cpu") -> RewardFunction:
    """Score replies with a one-output sequence classifier, from a Hub id or a folder.

    A conversation that is too long for the model gets None and is counted. It is never cut.
    """
    torch = _extras.load("torch", "reward-model")
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from jaxrl_llm.models import hub

    folder = hub.fetch(model, [*hub.SETTINGS, "*.txt", "*.model"])
    kinds = hub.read_json(folder / "config.json").get("architectures") or []
    require(
        any(kind.endswith("ForSequenceClassification") for kind in kinds),
        f"{model} is not a reward model: its architecture is {', '.join(kinds) or 'not stated'}. "
        "Give a model whose architecture ends in ForSequenceClassification.",
    )
    if not any(hub.fetch(model, hub.WEIGHTS).glob("*.safetensors")):
        hub.fetch(model, ["pytorch_model*.bin"])
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        network, loaded = AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype="float32" if device == "cpu" else "auto",
            trust_remote_code=False,
            output_loading_info=True,
        )
        network.to(device)
    except Exception as error:
        raise InputError(f"The reward model {model} cannot be loaded: {error}") from None
    missing, outputs = sorted(loaded["missing_keys"]), network.config.num_labels
    require(not missing, f"{model} has no weights for {', '.join(missing[:3])}. Use another model.")
    require(outputs == 1, f"{model} has {outputs} outputs. Give a reward model with one.")
    limit = min(tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", 1e9))

    def reward_model(
        prompts: Sequence[Any],
        completions: Sequence[Any],
        *,
        log_count: Callable[[str, int], None] = ignore,
        **_: Any,
    ) -> list[float | None]:
        inputs = [
            _encode(tokenizer, p, reply(c)) for p, c in zip(prompts, completions, strict=True)
        ]
        with torch.inference_mode():  # one at a time: many of these models have no padding token
            scores = [
                network(**x.to(device)).logits.item() if x.input_ids.shape[1] <= limit else None
                for x in inputs
            ]
        log_count("reward_model_too_long", scores.count(None))
        return scores

    name = folder.resolve() if Path(model).expanduser().is_dir() else model
    vars(reward_model)["_jaxrl_settings"] = {"model": str(name)}
    return reward_model
