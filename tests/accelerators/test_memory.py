"""`plan`'s estimate of memory against the CUDA compiler's, for whole models at their real depth.

Each case takes a minute or more, and prints its figures.
"""

import json
import re

import pytest
from paper_models import CONFIGS

from jaxrl_llm.cli import main
from jaxrl_llm.cli.presets import PRESETS

# The H100s for each preset. One that is not named gets a node of 8.
CHIPS = {"bnpo-1.5b": 1, "dcpo-7b": 32, "dcpo-14b": 32, "bpco-30b": 64, "bpco-30b-base": 64}


def _sizes(name):
    """What decides a preset's memory. Some differ only in their data, rewards and wording."""
    flags = PRESETS[name].flags()
    names = ("method", "prompts", "group", "minibatches", "max_prompt_tokens", "max_new_tokens")
    return json.dumps(
        [CONFIGS[flags["model"]], len(flags.get("reward", [])), *map(flags.get, names)]
    )


DISTINCT = {_sizes(name): name for name, preset in PRESETS.items() if "model" in preset.shared}
_EXACT_KL = "grpo --set kl_coef=0.04 --set kl_estimator=exact"
OTHER_SETTINGS = {
    "lora": ("bnpo-7b", "h100:1 --lora-rank 16"),
    "lora-sharded": ("mo-grpo-instructions", "h100:4 --lora-rank 64 --mesh fsdp=2,tensor=2"),
    "exact-kl": ("bnpo-1.5b", f"h100:1 {_EXACT_KL}"),
    "exact-kl-sharded": ("bnpo-7b", f"h100:8 --mesh fsdp=4,tensor=2 {_EXACT_KL}"),
    "three-axes": ("dcpo-3b", "a100:8 --prompts 32 --mesh data=2,fsdp=2,tensor=2"),
    "lora-lanes": ("bnpo-7b", "h100:8 --lora-rank 16 --seeds 8 --mesh tensor=4 --shapes fixed"),
    "lora-lanes-on-one": (
        "bnpo-1.5b",
        "h100:2 --lora-rank 16 --seeds 8 --prompts 8 --shapes fixed",
    ),
    "whole-lanes": ("bnpo-1.5b", "h100:8 --seeds 8 --prompts 8 --mesh fsdp=2 --shapes fixed"),
}
CASES = {name: (name, f"h100:{CHIPS.get(name, 8)}") for name in DISTINCT.values()} | OTHER_SETTINGS


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_never_under_and_at_most_15_percent_over(case, tmp_path, capsys):
    preset, words = CASES[case]
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[PRESETS[preset].shared["model"]]))

    def planned(source, *more):
        """The set-up's flags, and the GiB of each program."""
        command = ["plan", "--preset", preset, "--model", str(tmp_path), "--topology"]
        status = main([*command, *words.split(), *more])
        said = capsys.readouterr().out
        assert (status, said.count(f"Memory, {source}:")) == (0, 1), said
        sizes = {name: float(x) for name, x in re.findall(r"with the (\w+) +([\d.]+) GiB", said)}
        return said.rpartition(" with:")[2].split(), sizes

    flags, estimated = planned("estimated", "--no-compile")
    same_flags, compiled = planned("compiled")
    with capsys.disabled():
        print(f"\n{case} {words} {' '.join(flags)}: estimated {estimated}, compiled {compiled}")
    assert (same_flags, list(compiled)) == (flags, list(estimated))
    assert {"sampler", "update"} <= set(compiled)
    ratios = {name: estimated[name] / size for name, size in compiled.items()}
    assert {name: x for name, x in ratios.items() if not 1 <= x <= 1.15} == {}
