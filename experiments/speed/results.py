"""Keep each of the benchmark's results as a line of a file, and make a table of the newest."""

import json
from pathlib import Path
from typing import Any

import workloads
from measuring import is_training, ratio

_HEADINGS = (
    *("Job", "Seconds (of which sampling)", "The first time", "Memory"),
    *("Best peer", "Its seconds", "Its memory", "Ratio"),
)
_GROUPS = "{prompts} prompts \N{MULTIPLICATION SIGN} {group} responses of {length} tokens"
_JOBS = {
    "grpo": "{name}: " + _GROUPS,
    "distill": "Distillation: " + _GROUPS,
    "ppo": "PPO with a critic: " + _GROUPS,
    "episodes": "Episodes with a tool: " + _GROUPS,
    "sft": "SFT on {prompts} of GSM8K's solutions",
    "dpo": "DPO on {prompts} pairs",
    "quickstart": "The quick start",
    "generate": "`generate` for {prompts} prompts, of {length} tokens",
    "generate-one": "`generate` for {prompts} prompts in turn, of {length} tokens",
    "chat": "`chat` for {prompts} turns, of {length} tokens",
    "eval": "`eval` on {prompts} of GSM8K's questions, of {length} tokens",
    "export": "Export of {model}",
    "load": "Loading {prompts} rows of `{data}`",
    "grade": "Grading {prompts} of MATH's solutions",
}
_PEERS = {
    "trl": "TRL",
    "tunix": "Tunix",
    "lookup": "transformers, with prompt lookup",
    "continuous": "transformers, with continuous batching",
    "baseline": "The other checkout",
}
_BESIDE_TRANSFORMERS = {"load": "`datasets`", "grade": "math-verify"}


def append(file: Path, case: dict[str, Any], system: str, figures: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as opened:
        print(json.dumps({"case": case, "system": system, "figures": figures}), file=opened)


def _job(case: dict[str, Any], work: workloads.Workload) -> str:
    """The case in words."""
    sizes = {k: x for k, x in case["changes"].items() if k in ("prompts", "group", "new_tokens")}
    work = work._replace(**sizes)
    words = work._asdict() | {
        "name": "LoRA" if work.lora_rank else case["workload"].capitalize(),
        "prompts": f"{work.prompts:,}",
        "length": f"up to {work.new_tokens}" if work.stops else work.new_tokens,
        "model": Path(work.model).name,
    }
    others = [f"{k} {x}" for k, x in case["changes"].items() if k not in sizes]
    whole = ["as a whole command"] if case["command"] else []
    return ", ".join([_JOBS[work.kind].format(**words), *others, *whole])


def _seconds(x: dict[str, Any]) -> str:
    return f"{x['step']:.3g} ({x['sampling']:.3g})" if is_training(x) else f"{x['step']:.3g}"


def table(file: Path) -> str:
    """A row in Markdown for each case beside its fastest peer, and beside any other checkout."""
    cases: dict[str, dict[str, Any]] = {}
    for line in map(json.loads, file.read_text().splitlines()):
        cases.setdefault(json.dumps(line["case"]), {})[line["system"]] = line["figures"]
    rows = []
    for key, systems in cases.items():
        if not (ours := systems.pop("jaxrl_llm", None)):
            continue
        case, baseline = json.loads(key), systems.pop("baseline", None)
        work = workloads.sized(workloads.WORKLOADS[case["workload"]], case["size"])
        if ours.get("sampling"):  # so the job also trains, which that system does not
            systems.pop("continuous", None)
        peers = sorted(systems.items(), key=lambda peer: ratio(peer[1], ours))[:1]
        if baseline:
            peers.append(("baseline", baseline))
        start = (
            _job(case, work),
            _seconds(ours),
            f"{ours['first']:.3g}",
            f"{ours['memory']:.1f} GB",
        )
        for system, x in peers:
            name = _PEERS.get(system) or _BESIDE_TRANSFORMERS.get(work.kind, system)
            theirs = (name, _seconds(x), f"{x['memory']:.1f} GB", f"**{ratio(x, ours):.1f}**")
            rows.append((*start, *theirs))
        if not peers:
            rows.append((*start, *[""] * (len(_HEADINGS) - len(start))))
    headings, *lines = (f"| {' | '.join(row)} |" for row in (_HEADINGS, *rows))
    return "\n".join([headings, "|-" * len(_HEADINGS) + "|", *lines])
