"""Perplexity and KL of each way to quantize a model, on two texts, with the CPU time that each way took.

Finished rows are kept in --out, so a stopped table goes on where it was.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workload import prepare_torchao

import hwqat
from hwqat.backend.discovery import select
from hwqat.config.schema import EvalData, Optimizer, TrainData
from hwqat.data.batches import Batch, Order
from hwqat.evaluation.perplexity import Yardstick
from hwqat.kernels.device import Plan
from hwqat.models.losses import token_loss
from hwqat.models.prediction import LanguageModel
from hwqat.models.source import ModelSource
from hwqat.pipeline.stages import open_data
from hwqat.train.schedule import learning_rate

ROWS, LENGTH = 2, 256
WAYS = ("round-to-nearest", "torchao QAT", "calibration alone", "hwqat")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a .txt file to calibrate and train on")
    parser.add_argument("same_domain", help="a .txt file to measure on")
    parser.add_argument(
        "other_domain", help="a .jsonl file, whose rows' values are joined into text to measure on"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--scheme", default="w4a8")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--way", action="append", choices=WAYS, help="by default, all")
    parser.add_argument("--also", action="append", default=[], help="a finished run's folder to measure too")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=Path("outputs/quality"))
    return parser.parse_args()


def with_hwqat(way: str, arguments: argparse.Namespace, folder: Path) -> Callable[[Plan], Any]:
    data = {"data.train": arguments.train, "data.eval": arguments.same_domain, "data.max_eval_tokens": LENGTH}
    recipe, settings = {
        "round-to-nearest": ("quantize", {"quant.init": "rtn", "data.eval": None}),
        "calibration alone": ("quantize", data),
        "hwqat": ("qat", data | {"objective": "distill", "train.steps": arguments.steps}),
    }[way]
    common = {"model": arguments.model, "quant.scheme": arguments.scheme, "output_dir": folder}
    if recipe == "qat":
        common["train.save_every"] = 0
    hwqat.run(recipe, arguments.device, common | settings, overwrite=True)
    return ModelSource(str(folder)).load_for_inference


def with_torchao(arguments: argparse.Namespace, source: ModelSource) -> Callable[[Plan], Any]:
    """torchao brings no loss, so it gets hwqat's distillation, on the same batches with the same schedule."""
    plan = Plan(select(arguments.device))
    data = open_data(TrainData(train=arguments.train, eval=arguments.same_domain), source, plan)
    order, rates = Order(data.train, ROWS, seed=0, shuffle=True), Optimizer(lr=5e-5)
    teacher = LanguageModel(source.load_for_inference(plan), plan)
    student = LanguageModel(source.load_float(torch.float32).to(plan.device), plan)
    prepare_torchao(student.module)
    optimizer = torch.optim.AdamW(student.module.parameters(), weight_decay=0, fused=True)
    for step in range(arguments.steps):
        batch = Batch.of(order.rows(step), plan.device)
        optimizer.param_groups[0]["lr"] = learning_rate(rates, step, arguments.steps)
        loss = token_loss(student.predict(batch), batch.targets, teacher.predict(batch), 1.0)[0]
        (loss / len(batch.targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
    prepare_torchao(student.module, "convert")
    return lambda plan: student.module


def main() -> None:
    arguments = parse_arguments()
    ways = arguments.way or [way for way in WAYS if arguments.scheme == "w4a8" or "torchao" not in way]
    if "torchao QAT" in ways and arguments.scheme != "w4a8":
        raise SystemExit("torchao's side is set up for w4a8 only.")
    out = arguments.out / f"{Path(arguments.model).name}-{arguments.scheme}-{arguments.steps}"
    out.mkdir(parents=True, exist_ok=True)
    rows = map(json.loads, Path(arguments.other_domain).read_text(encoding="utf-8").splitlines())
    (out / "other.txt").write_text("\n\n".join("\n".join(row.values()) for row in rows), encoding="utf-8")

    backend, source = select(arguments.device), ModelSource(arguments.model)
    backend.activate()
    plan = Plan(backend, "fp32")
    texts = {arguments.same_domain: 24 * LENGTH, str(out / "other.txt"): 16 * LENGTH}
    yardsticks = [
        Yardstick(open_data(EvalData(eval=text, max_eval_tokens=tokens), source, plan).held_out)
        for text, tokens in texts.items()
    ]
    float_model = LanguageModel(source.load_for_inference(plan), plan)
    table: dict[str, Any] = {
        "float": {
            "seconds": 0,
            "scores": [one.measure_float(float_model, 0).model_dump() for one in yardsticks],
        }
    }
    del float_model
    for way in ways:
        record = out / f"{way}.json"
        if not record.exists():
            started = time.process_time()
            load = (
                with_torchao(arguments, source) if "torchao" in way else with_hwqat(way, arguments, out / way)
            )
            seconds, model = time.process_time() - started, LanguageModel(load(plan), plan)
            scores = [one.measure(model, 0).model_dump() for one in yardsticks]
            record.write_text(json.dumps({"seconds": seconds, "scores": scores}))
        table[way] = json.loads(record.read_text())
    for folder in arguments.also:
        model = LanguageModel(ModelSource(folder).load_for_inference(plan), plan)
        table[folder] = {"seconds": 0, "scores": [one.measure(model, 0).model_dump() for one in yardsticks]}
    print_table(table)


def print_table(table: dict[str, Any]) -> None:
    print("| | " + "perplexity | KL | recovered | " * 2 + "CPU minutes |\n" + "|---" * 8 + "|")
    rounded = table.get("round-to-nearest")
    for way, row in table.items():
        cells = []
        for index, score in enumerate(row["scores"]):
            gap = rounded["scores"][index]["kl"] if rounded and way not in ("float", WAYS[0]) else 0
            cells += [
                f"{score['perplexity']:.2f}",
                f"{score['kl']:.3f}",
                f"{1 - score['kl'] / gap:.0%}" if gap else "",
            ]
        minutes = f"{row['seconds'] / 60:.1f}" if row["seconds"] else ""
        print(f"| {way} | {' | '.join(cells)} | {minutes} |")


if __name__ == "__main__":
    main()
