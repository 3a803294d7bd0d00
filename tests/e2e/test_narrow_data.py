"""Scarce or narrow data is filled up with the model's own text, and the verdict says what it rests on."""

import json

import pytest

from hwqat.output.advice import in_plain_words

SHORT = "quant.scheme=w4a16", "quant.calibration_tokens=1024", "data.max_eval_tokens=1100", "data.eval=auto"


@pytest.mark.parametrize("count", [12, 600])
def test_rows_of_one_pattern_are_filled_up_for_calibration_and_for_the_verdict(run, tmp_path, count):
    rows = (json.dumps({"prompt": f"the cat {number % 3}", "response": "a dog"}) for number in range(count))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    report = run("quantize", f"data.train={tmp_path / 'rows.jsonl'}", *SHORT).report
    assert "scarce or narrow" in report.plan.decisions["calibration"]
    assert report.quality.tokens > 1000
    assert report.quality.calibrated.kl < report.quality.ptq.kl
    assert "and text that the float model wrote. On such text" in in_plain_words(report)


@pytest.mark.default_tokens
def test_varied_data_is_left_alone_and_a_few_tokens_earn_no_judgement(run):
    report = run("quantize").report
    assert "calibration" not in report.plan.decisions
    assert f"measured on {report.quality.tokens} tokens of" in in_plain_words(report)
    assert "close enough" not in in_plain_words(report)
