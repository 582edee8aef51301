"""Tiny random models, tokenizers and tasks for the tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxrl_llm import Prompts, Rollout, Scores
from jaxrl_llm.models import Config, Decoder, layout
from jaxrl_llm.policies import LanguageModel, Policy
from jaxrl_llm.recipes import configure
from jaxrl_llm.sampling.slots import Begun
from jaxrl_llm.step import learner
from jaxrl_llm.step.experience import select
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.step.state import initial
from jaxrl_llm.tasks import DeviceTask

SGD = {"optimizer": optax.sgd, "lr": 1.0, "max_grad_norm": None}
ONE = {"data": 1}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = Config(
    vocab_size=24, width=16, mlp_width=24, layers=2, heads=4, kv_heads=2, head_dim=4, context=256
)
SIZES = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 259,
}


def save_tokenizer(folder, bos=False, template=TEMPLATE):
    """Bytes (0-255), the one merge "ab" (256) and the special tokens (257-260)."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    inner = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("a", "b")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    if bos:
        inner.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 260)])
    PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        bos_token="<s>" if bos else None,
        chat_template=template and ("{{ bos_token }}" if bos else "") + template,
    ).save_pretrained(folder)


def save_model(folder, kind, dtype="float32", shard="1GB", **changes):
    """Save and return a transformers model in which every tensor is random, norms included."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return model


def language_model(config=CONFIG, scale=15.0, **fields):
    """A random policy with no tokenizer. `scale` makes its output depend on the context."""
    params = jax.jit(Decoder(config).init)(jax.random.key(0), jnp.zeros((1, 2), int))["params"]
    params = jax.tree.map(lambda x: x if np.all(x == 1) else scale * x, params)
    return LanguageModel(params=params, config=config, **{"max_new_tokens": 8} | fields)


def prompts(*rows, width=None, pad=0):
    width = width or max(map(len, rows))
    tokens = [[pad] * (width - len(row)) + list(row) for row in rows]
    mask = [[False] * (width - len(row)) + [True] * len(row) for row in rows]
    return Prompts(jnp.arange(len(rows)), jnp.array(tokens), jnp.array(mask))


@jax.jit(static_argnames="group")
def sample(policy, batch, seed=0, group=4, greedy=False):
    return policy.sample(batch, jax.random.key(seed), group, greedy)


@jax.jit
def score(policy, rollout):
    return policy.score(rollout)


def cut(rollout, lengths):
    """The first tokens of each response, for a sampler to go on from."""
    mask = rollout.mask & (np.arange(rollout.mask.shape[-1]) < lengths[..., None])
    finished = rollout.finished & (lengths == rollout.mask.sum(-1))
    tokens, logp, entropy = (x * mask for x in (rollout.tokens, rollout.logp, rollout.entropy))
    return Begun(tokens, mask, logp, entropy, jnp.int32(lengths), finished)


class Table(Policy, kw_only=True):
    """Independent tokens from a row of logits for each prompt. Token 0 stops the response."""

    def sample(self, prompts, key, group, greedy=False):
        logits = self.params[prompts.ids][:, None, None]
        drawn = jax.random.categorical(key, logits, shape=(len(logits), group, self.max_new_tokens))
        tokens = jnp.where(jnp.reshape(greedy, (-1, 1)), logits.argmax(-1), drawn)
        stops = tokens == 0
        rollout = Rollout(prompts, tokens, stops.cumsum(-1) - stops == 0, None, stops.any(-1))
        return rollout._replace(logp=self.score(rollout).logp)

    def score(self, rollout):
        logp = jax.nn.log_softmax(self.params[rollout.prompts.ids])
        entropy = -(jnp.exp(logp) * logp).sum(-1)[:, None, None]
        chosen = jax.vmap(lambda row, tokens: row[tokens])(logp, rollout.tokens)
        return Scores(chosen, entropy + 0 * chosen)

    state_size = 2

    def states(self, rollout):
        later = jnp.arange(rollout.mask.shape[-1]) > 0
        won = rollout.tokens[..., :1] == 1
        return jnp.float32(jnp.stack([later & won, later & ~won], -1))


class FirstToken(DeviceTask, kw_only=True):
    """Reward 1 for starting with token 1, except on the first `hopeless` prompts."""

    hopeless: int = struct.field(pytree_node=False, default=0)
    scale: float = 1.0

    def rewards(self, rollout, key):
        possible = rollout.prompts.ids[:, None] >= self.hopeless
        return self.scale * ((rollout.tokens[..., 0] == 1) & possible)


def table(size=8, length=3):
    return Table(params=jnp.zeros((size, 3)), max_new_tokens=length)


def assert_close(got, wanted, tolerance=1e-5):
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance, equal_nan=False),
        got,
        wanted,
    )


def untimed(metrics):
    """Without the metrics of how the work was scheduled and how long it took."""
    return {k: x for k, x in metrics.items() if "second" not in k and "usage/" not in k}


def take_step(method, policy, rollout, micro_batch=None, devices=1, steps=1):
    """The change in the parameters, the last step's metrics and the final state."""
    method = configure(method, prompts=len(rollout.mask), group=rollout.mask.shape[1])
    mesh = devices if isinstance(devices, dict) else {"data": devices}
    sizes = Sizes.on_devices(method.prompts, micro_batch, mesh)

    @jax.jit
    def run(policy, rollout):
        setup = Setup.of(method, policy, sizes=sizes, num_prompts=4)
        experience, start = select(setup, rollout), initial(setup, jnp.uint32(0))
        state, metrics = jax.lax.scan(
            lambda now, _: learner.learn(setup, now, experience)[::2], start, length=steps
        )
        change = jax.tree.map(jnp.subtract, state.params, start.params)
        return change, jax.tree.map(lambda x: x[-1], metrics), state

    with jax.set_mesh(sizes.mesh):
        placed = jax.device_put(policy, layout.shardings(policy, sizes.mesh))
        return jax.device_get(run(placed, rollout))


_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
)
THINKING = {
    "qwen3": _TURNS
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
    "r1": _TURNS + "<think>\n{% endif %}",
    "early r1": _TURNS + "{% endif %}",
}
"""Templates that treat traces as Qwen3's and R1-Distill's do, dropping them from past turns."""
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
DELTA = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
"""The sizes of a tiny Qwen3.5."""
