"""The sampling of the benchmark's job alone, with transformers' continuous batching."""

import statistics

import torch
from job import Job, serve
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

_PAGE = 32


def sample(job: Job) -> int | None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype).to(device).eval()
    prompts = [tokenizer.encode(text) for text in job.prompts for _ in range(job.group)]
    generation = GenerationConfig(
        **(
            {"do_sample": True, "top_k": 0, "temperature": job.temperature}
            if job.temperature
            else {}
        ),
        max_new_tokens=job.new_tokens,
        eos_token_id=tokenizer.eos_token_id if job.stops else -1,
        pad_token_id=tokenizer.pad_token_id,
    )
    pages = len(prompts) * ((job.prompt_tokens + job.new_tokens) // _PAGE + 2)
    room = {"page_size": _PAGE, "num_blocks": pages, "max_batch_tokens": 256}
    for _ in range(job.steps):
        job.begin_step()
        generation.max_new_tokens = job.tokens_now
        with job.timed("sampling"):
            results = model.generate_batch(
                prompts,
                generation_config=generation,
                continuous_batching_config=ContinuousBatchingConfig(**room | job.options),
                progress_bar=False,
            )
        job.end_step()
        ids = [x.generated_tokens for x in results.values()]
        if job.kind != "grpo":  # where the other systems count the tokens of the texts
            texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
            ids = tokenizer(texts, add_special_tokens=False).input_ids
        job.lines[-1]["length"] = statistics.mean(map(len, ids))
    return torch.cuda.max_memory_allocated() if device == "cuda" else None


if __name__ == "__main__":
    serve(sample)
