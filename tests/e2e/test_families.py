"""A sample of the survey that `make families` runs, with a type for each way in which they differ."""

import pytest

from hwqat_conformance.survey import survey


@pytest.mark.parametrize(
    ("family", "status", "remark"),
    [
        ("llava", "passed", ""),  # a wrapper whose files have other names
        ("mamba2", "passed", "w4a16 only"),  # its initialization reads a packed weight
        ("olmo_hybrid", "passed", ""),  # its files split a weight
        ("deepseek_v32", "passed", ""),  # its own code looks at a packed layer
        ("youtu", "passed", ""),  # loading it zeroes a row that training moves
        ("blip", "refused", "needs pixel_values"),
        ("qianfan_ocr", "refused", "cannot load this family quantized"),
    ],
)
def test_a_type_passes_or_the_plan_refuses_it(assets, tmp_path, family, status, remark):
    outcome = survey(family, assets.text, tmp_path / "survey")
    assert outcome.status == status, outcome.remark
    assert remark in outcome.remark if remark else not outcome.remark
