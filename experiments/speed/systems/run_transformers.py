"""The benchmark's job as a plain loop around transformers, with datasets and Math-Verify.

Each job imports only what it needs, since whole processes are timed too.
"""

import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

from job import LR, MAX_GRAD_NORM, Job, serve

_BATCH = 32


def _model_and_tokenizer(job: Job, dtype: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    job.save(platform="gpu" if device == "cuda" else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to(device), tokenizer


def train(job: Job) -> int | None:
    """GRPO, with `generate` and AdamW."""
    import torch

    model, tokenizer = _model_and_tokenizer(job, "float32")
    device = model.device.type
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    texts = [text for text in job.prompts for _ in range(job.group)]
    prompts = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    size = job.micro_batch or job.group

    def precision() -> torch.autocast:
        """Inside one of these, each weight is cast only once."""
        return torch.autocast(device, torch.bfloat16, enabled=job.dtype == "bfloat16")

    for _ in range(job.steps):
        job.begin_step()
        with job.timed("sampling"), precision():
            lengths = {"max_new_tokens": job.tokens_now}
            if not job.stops:
                lengths["min_new_tokens"] = job.tokens_now
            whole = model.generate(**prompts, **lengths, do_sample=True, top_k=0)
            responses = whole[:, prompts.input_ids.shape[1] :]
            ids = responses.tolist()  # which waits for the device
        ends = responses == tokenizer.eos_token_id
        mask = ends.cumsum(-1) - ends.long() == 0
        seen = torch.cat([prompts.attention_mask, mask], 1)
        rewards = torch.tensor(job.rewards(texts, tokenizer.batch_decode(ids)), device=device)
        rewards = rewards.view(-1, job.group)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)

        for start in range(0, len(whole), size):
            part = slice(start, start + size)
            with precision():
                logits = model(
                    whole[part, :-1],
                    seen[part, :-1],
                    position_ids=(seen[part, :-1].cumsum(-1) - 1).clamp(min=0),
                    logits_to_keep=mask.shape[1],
                    use_cache=False,
                ).logits
            logp = logits.float().log_softmax(-1).gather(-1, responses[part, :, None])[..., 0]
            means = (logp * mask[part]).sum(-1) / mask[part].sum(-1)
            (-(advantages.ravel()[part] * means).sum() / len(whole)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        job.lines[-1]["length"] = mask.sum(-1).float().mean().item()  # which waits for the device
        job.end_step()
    return torch.cuda.max_memory_allocated() if device == "cuda" else None


def _are_right(completions: list[str], rows: list[dict[str, Any]]) -> list[bool]:
    from math_verify import parse, verify

    pairs = zip(completions, rows, strict=True)
    return [verify(parse(f"${row['answer']}$"), parse(text)) for text, row in pairs]


def generate(job: Job) -> None:
    """Answer the prompts in batches, one by one, or as the turns of a conversation."""
    import torch
    from transformers import DynamicCache

    model, tokenizer = _model_and_tokenizer(job, job.dtype)
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": job.temperature}
    options = (sampling if job.temperature else {"do_sample": False}) | job.options
    torch.manual_seed(0)

    @torch.inference_mode()
    def answer(prompts: list[str], **more: Any) -> tuple[list[str], Any]:
        asked = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
        whole = model.generate(**asked, max_new_tokens=job.tokens_now, **options, **more)
        replies = whole[:, asked.input_ids.shape[1] :]
        return tokenizer.batch_decode(replies, skip_special_tokens=True), whole

    def converse() -> list[str]:
        """The cache is kept between turns, as far as the tokens stay the same."""
        history, cache, cached = [], DynamicCache(config=model.config), []
        keeps_cache = "prompt_lookup_num_tokens" not in options  # which a kept cache makes go wrong
        for asked in job.conversations:
            history += asked
            text = tokenizer.apply_chat_template(
                history, tokenize=False, add_generation_prompt=True
            )
            agree = map(int.__eq__, cached, tokenizer.encode(text))
            same = sum(itertools.takewhile(bool, agree))
            if same < cache.get_seq_length():
                cache.crop(same - cache.get_seq_length())
            (reply,), whole = answer([text], past_key_values=cache if keeps_cache else None)
            history, cached = [*history, {"role": "assistant", "content": reply}], whole[0].tolist()
        return [x["content"] for x in history[1::2]]

    rows = job.rows() if job.data else [{"prompt": x} for x in job.prompts]
    rows.sort(key=lambda row: len(row["prompt"]))  # so that batches need little padding
    prompts, size = [x["prompt"] for x in rows], 1 if job.kind == "generate-one" else _BATCH
    batches = [prompts[i : i + size] for i in range(0, len(prompts), size)]
    for line in job.each_step():
        texts = converse() if job.kind == "chat" else [x for y in batches for x in answer(y)[0]]
        if job.kind == "eval":
            line["accuracy"] = statistics.mean(_are_right(texts, rows))
        job.end_step()
        ids = tokenizer(texts, add_special_tokens=False).input_ids
        line["length"] = statistics.mean(map(len, ids))


def export(job: Job) -> None:
    model, tokenizer = _model_and_tokenizer(job, "float32")
    for _ in job.each_step():
        with tempfile.TemporaryDirectory() as out:
            model.save_pretrained(out)
            tokenizer.save_pretrained(out)
            job.end_step()


def load(job: Job) -> None:
    """Read and tokenise the rows as TRL's trainers do, but in batches, which is faster."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.model)

    def ids(chats: list[Any], **options: Any) -> list[list[int]]:
        return tokenizer.apply_chat_template(chats, return_dict=False, **options)

    def tokenised(rows: dict[str, list[Any]]) -> dict[str, Any]:
        if "messages" in rows:
            prompts, wholes = [x[:-1] for x in rows["messages"]], {"whole": rows["messages"]}
        elif "chosen" in rows:
            prompts, sides = rows["prompt"], ("chosen", "rejected")
            wholes = {x: [a + b for a, b in zip(prompts, rows[x], strict=True)] for x in sides}
        else:
            prompts, wholes = [[{"role": "user", "content": x}] for x in rows["question"]], {}
        found = {f"{name}_ids": ids(chats) for name, chats in wholes.items()}
        return found | {"prompt_ids": ids(prompts, add_generation_prompt=True)}

    datasets.disable_progress_bars()
    kind = {".jsonl": "json", ".csv": "csv", ".parquet": "parquet"}[Path(job.data).suffix]
    for _ in job.each_step():
        with tempfile.TemporaryDirectory() as cache:
            data = getattr(datasets.Dataset, f"from_{kind}")(job.data, cache_dir=cache)
            data.map(tokenised, **{"batched": True} | job.options)
            job.end_step()


def grade(job: Job) -> None:
    rows = job.rows()
    for line in job.each_step():
        line["accuracy"] = statistics.mean(_are_right([x["completion"] for x in rows], rows))
        job.end_step()


_JOBS = dict.fromkeys(("generate", "generate-one", "chat", "eval"), generate)
_JOBS |= {"grpo": train, "export": export, "load": load, "grade": grade}

if __name__ == "__main__":
    serve(lambda job: _JOBS[job.kind](job))
