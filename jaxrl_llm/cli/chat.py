"""The `chat` command."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import tyro

from jaxrl_llm import notes, settings
from jaxrl_llm.cli import inheritance
from jaxrl_llm.cli.declaring import command
from jaxrl_llm.errors import InputError, printable, require, require_seed
from jaxrl_llm.settings import Generation, Prompting, setting

_INHERIT = inheritance.help_of_inherit("If MODEL is a run, take its", not_taken=["chat"])
_NEW = "/new"


def _messages() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline().encode().decode("utf-8-sig")
        except UnicodeError:
            raise InputError("The input is not UTF-8 text. Save it again as UTF-8.") from None
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


@command(without=("max_prompt_tokens",))
@dataclasses.dataclass(frozen=True, kw_only=True)
class Chat(Prompting, Generation):
    """Talk to a model or a run. Each line is a message, and /new starts another conversation.

    Example: jaxrl-llm chat runs/first
    """

    source: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="MODEL")] = None
    """A Hugging Face Hub id, a model's folder, a run's, RUN/best or RUN/checkpoints/STEP."""
    model: str | None = setting(None, names_files=True)
    """The same, as the other commands write it."""
    chat: bool = True
    """--no-chat has the model continue each line as it is, with no template and no history."""
    inherit: Annotated[bool, _INHERIT] = True
    max_new_tokens: int | None = None
    """The longest reply: by default 1024 tokens, or 4096 with a reasoning trace."""
    temperature: float = 1.0
    """0 takes the likeliest token each time."""
    seed: int = 0
    """Fixes the replies."""

    def _load(self, model: str) -> tuple[Any, str | None, str | None]:
        """The policy, the system message and the instruction."""
        from jaxrl_llm.policies.loading import language_model
        from jaxrl_llm.starting import join_hosts

        join_hosts(hosts=1)
        given = inheritance.given(self, Prompting, Generation)
        not_taken = ["chat"] if self.chat else ["chat", "system"]
        inherited = inheritance.of(model, given, self.inherit, not_taken=not_taken)
        asked = given | inherited.taken
        for note in (*inherited.notes, f"Loading {model} ..."):
            notes.say(note)
        policy = language_model(model, **settings.values(asked, Generation))
        return policy, asked["system"], asked["instruction"]

    def run(self) -> None:
        """Replies go to standard output, and all else to standard error."""
        require(bool(self.source) != bool(self.model), "Name one model: jaxrl-llm chat MODEL")
        require(self.chat or not self.system, "--no-chat sends no system message. Remove one.")
        require_seed(self.seed)
        import jax
        import numpy as np

        from jaxrl_llm.policies import generation
        from jaxrl_llm.tasks.instruction import appended

        policy, system, instruction = self._load(str(self.source or self.model))
        conversing = self.chat and policy.tokenizer.has_chat_template
        if self.chat and not conversing:
            notes.say("This model has no chat template, so it continues each line.")
        notes.say(f"Type a message. {_NEW} starts again, and Ctrl-D ends.")

        history: list[dict[str, str]] = []
        for turn, text in zip(itertools.count(), _messages()):
            if text.strip() == _NEW:
                history = []
                continue
            asked = [*history, {"role": "user", "content": text}]
            prompt = appended(asked if conversing else text, instruction)
            prompt = policy.tokenizer.as_sent(prompt, conversing, system)
            ids = np.array(policy.tokenizer.encode(prompt, policy.thinking), np.int32)
            if len(ids) > policy.longest_prompt:
                problem = (
                    f"That makes {len(ids)} tokens, and the model has room for "
                    f"{policy.longest_prompt}. Shorten the message, or start again with {_NEW}."
                )
                require(sys.stdin.isatty(), problem)
                notes.say(problem)
                continue
            key = jax.random.fold_in(jax.random.key(self.seed), turn)
            rollout = generation.reply(policy, ids, policy.longest_prompt, key)
            ((reply,),) = policy.decode(rollout)
            print(printable(reply), flush=True)
            if not rollout.finished.all():
                notes.say("(The reply was cut off by --max-new-tokens.)")
            history = [*asked, {"role": "assistant", "content": reply}]
