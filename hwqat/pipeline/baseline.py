"""What a run measures before it trains, and stores so that `--resume` need not measure it again."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file

from hwqat.backend.hook_results import Matmul
from hwqat.data.samples import Corpus, Sample
from hwqat.distributed import collectives
from hwqat.models.prediction import LogitTransform, Prediction
from hwqat.output.manifest import Damaged, read_manifest, write_manifest
from hwqat.output.report import BitAllocation, Continuation, Experts, Layer, Record, Score
from hwqat.train.identity import Identity


class Measured(Record):
    """A saved model, as it loaded back."""

    layers: list[Layer] = []
    quantized_share: float = 0.0
    score: Score | None = None
    spare_kl: float | None = None
    samples: list[Continuation] = []
    experts: Experts | None = None


@dataclass(frozen=True)
class Baseline:
    float_score: Score
    predictions: list[Prediction]
    """The float model's, on the held-out data."""
    texts: list[str]
    spare_predictions: list[Prediction] = field(default_factory=list)
    rounded: Measured | None = None
    allotment: BitAllocation | None = None

    def store(self, folder: Path, self_text: Corpus, run: Identity) -> None:
        first, lists = self.predictions[0], {"hidden": self.predictions, "spare": self.spare_predictions}
        tensors = {f"{kind}.{index}": one.hidden for kind in lists for index, one in enumerate(lists[kind])}
        tensors |= {"weight": first.weight} | ({} if first.bias is None else {"bias": first.bias})
        record = {
            "float": self.float_score.model_dump(),
            "ptq": self.rounded and self.rounded.model_dump()["score"],
            "ptq_spare_kl": self.rounded and self.rounded.spare_kl,
            "shaping": asdict(first.transform),
            "before": self.texts,
            "allotment": self.allotment and self.allotment.model_dump(),
            "run": run.model_dump(mode="json"),
        }

        def write() -> None:
            save_file(tensors, folder / "float.safetensors")
            with (folder / "self.jsonl").open("w") as file:
                for sample in self_text:
                    print(json.dumps({"input_ids": sample.table[0].tolist()}), file=file)

        collectives.on_lead(write)
        write_manifest(folder, record)

    @classmethod
    def recall(cls, folder: Path, matmul: Matmul) -> "tuple[Baseline, Corpus, Identity] | None":
        """What `store` wrote, if it is whole."""
        with suppress(Damaged):
            record, tensors = read_manifest(folder), load_file(folder / "float.safetensors")
            with (folder / "self.jsonl").open() as file:
                text = Corpus(Sample.of(json.loads(line)["input_ids"]) for line in file)
            head = tensors["weight"], tensors.get("bias"), LogitTransform(**record["shaping"]), matmul
            held_out, spare = (
                [Prediction(tensors[f"{kind}.{index}"], *head) for index in range(_count(tensors, kind))]
                for kind in ("hidden", "spare")
            )
            rounded = record["ptq"] and Measured(score=record["ptq"], spare_kl=record.get("ptq_spare_kl"))
            allotment = BitAllocation(**record["allotment"]) if record.get("allotment") else None
            texts = record.get("before", [])
            baseline = cls(Score(**record["float"]), held_out, texts, spare, rounded, allotment)
            return baseline, text, Identity.model_validate(record["run"])
        return None


def _count(keys: Iterable[str], kind: str) -> int:
    return sum(key.startswith(f"{kind}.") for key in keys)
