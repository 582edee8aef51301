"""Run any other reward model in torch, in batches, with one copy for each node.

The first process on each node holds the model and scores for the others there. Nodes are told apart
by host name. A text that is longer than a batch's tokens gets a batch to itself. The architectures
in `PADDABLE` are padded on the right, whether or not they have a padding token.
"""

import math
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from safetensors import safe_open

from jaxrl_llm import hosts
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models.huggingface import hub, peft
from jaxrl_llm.rewards import _extras

Encoding = Mapping[str, list[int]]
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192  # in one batch, with its padding
_MOST_PADDING = 0.2  # of any row
# Padding on the right changes no score of these, as the tests check for each. Others may pool
# the last column, or mix in neighbouring columns whatever the attention mask says.
PADDABLE = (
    *("albert", "bert", "deberta-v2", "distilbert", "electra", "modernbert", "roberta"),
    *("xlm-roberta", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral"),
    *("qwen2", "qwen3", "qwen3_moe"),
)


def _can_pad(config: Any) -> bool:
    if config.model_type not in PADDABLE:
        return False
    if "longrope" in str(getattr(config, "rope_parameters", None)):
        return False  # its frequencies depend on the length of the batch
    return config.pad_token_id is None or 0 <= config.pad_token_id < config.vocab_size


def _batches(texts: Sequence[list[int]], config: Any, most_tokens: int) -> Iterator[list[int]]:
    """The texts' numbers, in batches of like length, or of equal length if padding is unsafe."""
    can_pad, end = _can_pad(config), getattr(config, "eos_token_id", -1)
    alike: dict[tuple[int, ...], list[int]] = {}
    for i in sorted(range(len(texts)), key=lambda i: -len(texts[i])):
        # BART and T5 also need the same number of end tokens in every row.
        alike.setdefault(() if can_pad else (len(texts[i]), texts[i].count(end)), []).append(i)
    for numbers in alike.values():
        while numbers:
            width = len(texts[numbers[0]])
            fitting = numbers[: max(1, most_tokens // width)]
            batch = [i for i in fitting if len(texts[i]) >= (1 - _MOST_PADDING) * width]
            yield batch
            numbers = numbers[len(batch) :]


def _tensor_names(files: Sequence[Path]) -> list[str]:
    by_file = (safe_open(file, framework="numpy").keys() for file in files)
    return [name for names in by_file for name in names]


class TorchClassifier:
    """Any of transformers' sequence classifiers. With one process it is loaded at once."""

    device_bytes = 0

    def __init__(self, model: str | Path, folder: Path, device: str) -> None:
        self._torch = _extras.load("torch", "reward-model")
        self._model, self._folder, self._device = model, folder, device
        files = sorted(hub.fetch(model, hub.WEIGHTS).glob("*.safetensors"))
        if not files:
            hub.fetch(model, ["pytorch_model*.bin"])
        self._config = self._checked_config(files)
        self.context: float = getattr(self._config, "max_position_embeddings", math.inf)
        if self.context < 0:  # XLNet's way to say that it has no limit
            self.context = math.inf
        self.by_group = jax.process_count() == 1
        self.is_shared = False  # whether the hosts score together
        self._served: list[int] = []  # the hosts whose texts this one scores
        self._network: Any = None
        if jax.process_count() == 1:
            self._load()

    def _failure(self, action: str, error: Exception) -> InputError:
        is_full = any(x in str(error) for x in ("out of memory", "ALLOC_FAILED"))
        if is_full and self._device != "cpu":
            return InputError(
                f"The reward model {self._model} ran out of memory on {self._device}. JAX takes "
                "most of each GPU that it sees when it starts. Leave torch more with "
                "XLA_PYTHON_CLIENT_MEM_FRACTION=0.5 or less, or choose another --reward-device."
            )
        return InputError(f"The reward model {self._model} {action}: {error}")

    def _checked_config(self, files: Sequence[Path]) -> Any:
        """The config, after the checks that read no weights."""
        from transformers import AutoConfig, AutoModelForSequenceClassification

        torch, model = self._torch, self._model
        try:
            torch.device(self._device)
            config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            with torch.device("meta"):  # shapes with no memory behind them
                blank = AutoModelForSequenceClassification.from_config(
                    config, trust_remote_code=False
                )
            names = _tensor_names(files)
        except Exception as error:
            raise self._failure("cannot be loaded", error) from None
        outputs = config.num_labels
        require(outputs == 1, f"{model} has {outputs} outputs. Give a reward model with one.")
        heads = [name for name, x in blank.named_modules() if getattr(x, "out_features", 0) == 1]
        if heads and names and not peft.has_adapter(model):
            head = f"{heads[-1]}.weight"
            require(
                any(name.endswith(head) for name in names),
                f"{model} has no weights for {head}. Use another model.",
            )
        return config

    def _load(self) -> None:
        if self._network is not None:
            return
        from transformers import AutoModelForSequenceClassification

        try:
            network, loaded = AutoModelForSequenceClassification.from_pretrained(
                self._folder,
                dtype="float32" if self._device == "cpu" else "auto",
                trust_remote_code=False,
                output_loading_info=True,
            )
            network.to(self._device)
        except Exception as error:
            raise self._failure("cannot be loaded", error) from None
        missing = ", ".join(sorted(loaded["missing_keys"])[:3])
        require(not missing, f"{self._model} has no weights for {missing}. Use another model.")
        self._network = network

    def load_onto(self, mesh: Mesh | None) -> None:
        """Load it in the first process of each node. All hosts must call this together."""
        nodes, own = hosts.gather(socket.gethostname()), jax.process_index()
        self._served = [host for host, node in enumerate(nodes) if nodes.index(node) == own]
        with hosts.together():
            if self._served:
                self._load()
            else:
                self._network = None
        self.is_shared = len(nodes) > 1

    def _batch_scores(self, batch: Sequence[Encoding]) -> list[float]:
        pad_id = getattr(self._config.get_text_config(), "pad_token_id", None)
        if pad_id is None:
            # A decoder scores the last token that is not padding, and refuses a batch unless
            # it has a padding token. Any id that ends none of these texts can stand in.
            last_ids = {x["input_ids"][-1] for x in batch}
            pad_id = min(set(range(len(batch) + 1)) - last_ids)
            self._network.config.get_text_config().pad_token_id = pad_id
        width = max(len(x["input_ids"]) for x in batch)
        if any(len(x["input_ids"]) < width for x in batch):
            batch = [{"attention_mask": [1] * len(x["input_ids"]), **x} for x in batch]
        inputs = {}
        for name in batch[0]:
            filler = pad_id if name == "input_ids" else 0
            rows = [x[name] + [filler] * (width - len(x[name])) for x in batch]
            inputs[name] = self._torch.tensor(rows).to(self._device)
        with self._torch.inference_mode():
            return list(self._network(**inputs).logits[:, 0].tolist())

    def _scores(self, encodings: Sequence[Encoding]) -> list[float]:
        most_tokens = _CPU_TOKENS if self._device == "cpu" else _ACCELERATOR_TOKENS
        scores: dict[int, float] = {}
        for batch in _batches([x["input_ids"] for x in encodings], self._config, most_tokens):
            try:
                scores |= zip(batch, self._batch_scores([encodings[i] for i in batch]), strict=True)
            except Exception as error:
                raise self._failure("failed on its texts", error) from error
        return [scores[i] for i in range(len(encodings))]

    def scores(self, encodings: Sequence[Encoding]) -> list[float]:
        """A score for each of this host's encoded texts."""
        if not self.is_shared:
            self._load()
            return self._scores(encodings)
        shares = hosts.gather(encodings)
        with hosts.together():
            scores = iter(self._scores([x for host in self._served for x in shares[host]]))
        served = {host: [next(scores) for _ in shares[host]] for host in self._served}
        by_host = {host: own for each in hosts.gather(served) for host, own in each.items()}
        return by_host[jax.process_index()]
