"""How much lag do GRPO, DCPO and CISPO bear, with and without truncated importance weights?

Predictions, written before the first run. A lag of 1 costs nothing measurable. At the rate that is
best without a lag, scores fall as the lag grows, and sooner without the correction: the clip is
then centred on the old sampler, so GRPO and DCPO stop learning from the tokens that have moved
most. CISPO clips only its weights, and should need the correction least.
"""

from study import HELD_OUT, Study, band, final, run, shown, tuned_and_every_rate

from jaxrl_llm import methods, tasks

LAGS = (0, 1, 4, 8, 16, 32)
CAPS = {"corrected": 2.0, "uncorrected": None}


def main(study: Study) -> None:
    task, lags = tasks.questions(256, length=4, held_out=256), study.size(LAGS, (0, 2))
    names = study.size(("grpo", "dcpo", "cispo"), ("cispo",))
    for name, axes in zip(names, study.panels(3), strict=False):
        variants = {x: methods.named(name)(importance_cap=cap) for x, cap in CAPS.items()}
        options = {"steps": 200, "prompts": 16, "each": ("lag", lags)}
        best, every = tuned_and_every_rate(study, variants, task.policy(), task, **options)
        rate = float(best["corrected"]["lr"].sel(lag=0))
        same = {x: final(every[x][HELD_OUT]).sel(lr=rate).transpose("seed", "lag") for x in CAPS}
        start = same["corrected"].sel(lag=0)
        print(f"{name} without a lag, at its best rate of {rate:g}: {shown(start)}")
        for kind in CAPS:
            retuned = final(best[kind][HELD_OUT]).transpose("seed", "lag")
            colour = band(axes, range(len(lags)), same[kind], kind)
            band(axes, range(len(lags)), retuned, color=colour, ls="--")
            for lag in lags[1:]:
                changes = (shown(100 * (x.sel(lag=lag) - start)) for x in (same[kind], retuned))
                print(
                    "  {}, lag {}: {} points; {} at its own best rate".format(kind, lag, *changes)
                )
        gaps = 100 * (same["corrected"] - same["uncorrected"])
        print("  the correction adds", *(f"{shown(gaps.sel(lag=x))} at {x};" for x in lags[1:]))
        axes.set(title=name.upper(), xlabel="lag (dashed: rate tuned again)", ylabel="held out")
        axes.set_xticks(range(len(lags)), map(str, lags))
        axes.legend(fontsize="small")


if __name__ == "__main__":
    run(main)
