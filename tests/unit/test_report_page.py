"""Which metrics the report's page shows."""

import json

from jaxrl_llm import report


def test_a_monitor_or_a_reward_that_is_always_0_is_shown(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "settings": {}}))
    zeros = dict.fromkeys(["monitor/honest", "objective/solved/mean", "idle_count"], 0)
    lines = [json.dumps({"step": i, "reward": i} | zeros) + "\n" for i in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    report.write([tmp_path], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [name in page for name in zeros] == [True, True, False]
