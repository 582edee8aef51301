"""What the benchmark asks of each system, and how that reports. Only the standard library."""

import contextlib
import dataclasses
import json
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LR, MAX_GRAD_NORM = 1e-6, 1.0
TURNS = 3  # of an episode
_WARM_UP_TOKENS = 8


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def checksum(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """The reward of an episode, whose tool is `add`."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]


@dataclasses.dataclass
class Job:
    """The same work at every step: one update with AdamW, or one pass over the prompts or data."""

    model: str  # a folder
    prompts: list[str]  # as the model sees them, or the user's messages in a chat or an episode
    prompt_tokens: int  # in the longest
    group: int
    new_tokens: int
    stops: bool  # whether a response may end early
    steps: int
    dtype: str
    micro_batch: int | None
    tied: int  # how many of the prompts get equal rewards
    options: dict[str, Any]
    kind: str = "grpo"  # one of the keys of `workloads.PEERS`
    teacher: str | None = None  # a folder, for distillation by the reverse KL
    lora_rank: int | None = None
    data: str = ""  # a file
    temperature: float = 1.0  # of generate and chat, where 0 is greedy
    # Only jaxrl_llm reads the next four.
    kl: str | None = None  # the estimator of GRPO's KL term, if it is to have one
    stop_ids: int = 0  # how many tokens end a response, in place of the model's own
    sample_batch: int | None = None
    trace: str | None = None  # a file for the trace of one more step, which is not timed

    def __post_init__(self) -> None:
        self.lines: list[dict[str, float]] = []
        self.result: dict[str, Any] = {"steps": self.lines, "device": None}

    def rewards(self, prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
        """A checksum, which almost never ties and so lets no system skip work unasked."""
        with self.timed("reward"):
            return [
                (self.prompts.index(prompt) >= self.tied) * zlib.crc32(text.encode()) / 2**32
                for prompt, text in zip(prompts, completions, strict=True)
            ]

    @property
    def tokens_now(self) -> int:
        """For a peer that compiles nothing, whose uncounted first step can therefore be short."""
        is_warming_up = self.stops and len(self.lines) == 1 < self.steps
        return _WARM_UP_TOKENS if is_warming_up else self.new_tokens

    @property
    def conversations(self) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": text}] for text in self.prompts]

    def rows(self) -> list[dict[str, Any]]:
        """The data, if it is in JSON Lines."""
        return [json.loads(line) for line in Path(self.data).read_text().splitlines()]

    def each_step(self) -> Iterator[dict[str, float]]:
        """Begin each step, and give its line. The caller ends it, and may then add to the line."""
        for _ in range(self.steps):
            self.begin_step()
            yield self.lines[-1]

    def begin_step(self) -> None:
        self.lines.append({"began": time.time(), "sampling": 0.0, "reward": 0.0})

    def end_step(self) -> None:
        self.lines[-1]["step"] = time.time() - self.lines[-1]["began"]
        self.save()

    def save(self, **more: Any) -> None:
        """Write the result so far, so that a later crash does not lose it."""
        self.result |= more
        draft = Path(sys.argv[1], "draft.json")
        draft.write_text(json.dumps(self.result))
        draft.replace(draft.with_name("result.json"))

    @contextlib.contextmanager
    def timed(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.lines[-1][part] += time.perf_counter() - start


def serve(train: Callable[[Job], int | None]) -> None:
    """Run the job in the folder that the command names. `train` returns any device's peak bytes."""
    job = Job(**json.loads(Path(sys.argv[1], "job.json").read_bytes()))
    try:
        job.save(device=train(job))
    except Exception as error:
        job.save(error=f"{type(error).__name__}: {error!s:.1000}")
        raise
