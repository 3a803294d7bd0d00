"""Perplexity and KL of each way to quantize a model, on two texts, with the CPU time that each way took.

Finished rows are kept in --out, so a stopped table goes on where it was. They are used again only with the
same code, data and device.
"""

import argparse
import hashlib
import json
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from workload import prepare_torchao

import hwqat
import hwqat_cpu
import hwqat_recipes
from hwqat.backend.discovery import select
from hwqat.config.schema import EvalData, Optimizer, TrainData
from hwqat.data.batches import Batch, Order
from hwqat.evaluation.perplexity import score, score_float
from hwqat.kernels.device import DeviceContext
from hwqat.losses.token_losses import token_loss
from hwqat.models.prediction import LanguageModel
from hwqat.plan_log import PlanLog
from hwqat.recipe import RunContext
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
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


def run_context(device: str, dtype: str) -> RunContext:
    backend, log = select(device), PlanLog()
    backend.activate()
    return RunContext("quality", DeviceContext.open(backend, log, dtype), log)


def as_text(jsonl: str) -> str:
    rows = map(json.loads, Path(jsonl).read_text(encoding="utf-8").splitlines())
    return "\n\n".join("\n".join(row.values()) for row in rows)


def conditions(arguments: argparse.Namespace, run: RunContext) -> str:
    """A digest of all that a row depends on."""
    packages = (Path(str(package.__file__)).parent for package in (hwqat, hwqat_cpu, hwqat_recipes))
    code = [
        path for folder in packages for path in sorted(folder.rglob("*")) if path.suffix in (".py", ".so")
    ]
    data = map(Path, (__file__, arguments.train, arguments.same_domain, arguments.other_domain))
    rest = (
        run.context.backend.probe.devices,
        ModelSource(arguments.model).fingerprint(),
        *map(version, ("torch", "torchao", "transformers")),
    )
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in (*code, *data)) + repr(rest).encode()
    ).hexdigest()[:12]


def with_hwqat(way: str, arguments: argparse.Namespace, folder: Path) -> None:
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


def with_torchao(arguments: argparse.Namespace, source: ModelSource) -> Any:
    """torchao brings no loss, so it gets hwqat's distillation, on the same batches with the same schedule."""
    run = run_context(arguments.device, "auto")
    data = run.open_data(TrainData(train=arguments.train, eval=arguments.same_domain), source)
    order, rates = Order(data.train, ROWS, seed=0, shuffle=True), Optimizer(lr=5e-5)
    teacher, module = run.load_model(source), source.float_model(read_weights(source), torch.float32, True)
    student = LanguageModel(module.to(run.context.device), source, run.context)
    prepare_torchao(student.module)
    optimizer = torch.optim.AdamW(student.module.parameters(), weight_decay=0, fused=True)
    for step in range(arguments.steps):
        batch = Batch.of(order.rows(step), run.context.device)
        optimizer.param_groups[0]["lr"] = learning_rate(rates, step, arguments.steps)
        loss = token_loss(student.predict(batch), batch.targets, teacher.predict(batch), 1.0)[0]
        (loss / len(batch.targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
    prepare_torchao(student.module, "convert")
    return student.module


def main() -> None:
    arguments = parse_arguments()
    ways = arguments.way or [way for way in WAYS if arguments.scheme == "w4a8" or "torchao" not in way]
    if "torchao QAT" in ways and arguments.scheme != "w4a8":
        raise SystemExit("torchao's side is set up for w4a8 only.")
    out = arguments.out / f"{Path(arguments.model).name}-{arguments.scheme}-{arguments.steps}"
    out.mkdir(parents=True, exist_ok=True)
    (out / "other.txt").write_text(as_text(arguments.other_domain), encoding="utf-8")

    run, source = run_context(arguments.device, "fp32"), ModelSource(arguments.model)
    texts = {arguments.same_domain: 24 * LENGTH, str(out / "other.txt"): 16 * LENGTH}
    held_out = [
        run.open_data(EvalData(eval=text, max_eval_tokens=most), source).held_out
        for text, most in texts.items()
    ]
    of_float = [score_float(run.load_model(source), rows, 0) for rows in held_out]

    def row(model: LanguageModel, seconds: float) -> dict[str, Any]:
        scores = [score(model, rows, 0, own[1]) for rows, own in zip(held_out, of_float, strict=True)]
        return {"seconds": seconds, "scores": [one.model_dump() for one in scores]}

    table: dict[str, Any] = {"float": {"seconds": 0, "scores": [own.model_dump() for own, _ in of_float]}}
    for way in ways:
        record = out / f"{way}-{conditions(arguments, run)}.json"
        if not record.exists():
            started = time.process_time()
            if "torchao" in way:
                model = LanguageModel(with_torchao(arguments, source), source, run.context)
            else:
                with_hwqat(way, arguments, out / way)
                model = run.load_model(ModelSource(str(out / way)))
            record.write_text(json.dumps(row(model, time.process_time() - started)))
        table[way] = json.loads(record.read_text())
    table |= {folder: row(run.load_model(ModelSource(folder)), 0) for folder in arguments.also}
    print_table(table)


def print_table(table: dict[str, Any]) -> None:
    print("| | " + "perplexity | KL | recovered | " * 2 + "CPU minutes |\n" + "|---" * 8 + "|")
    rounded = table.get("round-to-nearest")
    for way, row in table.items():
        cells = []
        for index, own in enumerate(row["scores"]):
            gap = rounded["scores"][index]["kl"] if rounded and way not in ("float", WAYS[0]) else 0
            cells += [
                f"{own['perplexity']:.2f}",
                f"{own['kl']:.3f}",
                f"{1 - own['kl'] / gap:.0%}" if gap else "",
            ]
        minutes = f"{row['seconds'] / 60:.1f}" if row["seconds"] else ""
        print(f"| {way} | {' | '.join(cells)} | {minutes} |")


if __name__ == "__main__":
    main()
