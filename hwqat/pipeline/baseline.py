"""Where a run starts: the model's own text, and the scores of the float model and of plain rounding."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from hwqat.backend.hook_results import Matmul
from hwqat.data.samples import Corpus, Sample
from hwqat.distributed import collectives
from hwqat.models.prediction import Prediction, Shaping
from hwqat.output.atomic import publishing
from hwqat.output.manifest import Damaged, read_manifest, write_manifest
from hwqat.output.report import Score
from hwqat.train.identity import Identity


@dataclass(frozen=True)
class Baseline:
    float_score: Score
    predictions: list[Prediction]
    """The float model's, on the held-out data."""
    texts: list[str]
    rounded_score: Score | None = None

    def store(self, folder: Path, self_text: Corpus, run: Identity) -> None:
        first = self.predictions[0]
        tensors = {f"hidden.{index}": one.hidden for index, one in enumerate(self.predictions)}
        tensors |= {"weight": first.weight} | ({} if first.bias is None else {"bias": first.bias})
        record = {
            "float": self.float_score.model_dump(),
            "ptq": self.rounded_score and self.rounded_score.model_dump(),
            "shaping": asdict(first.shaping),
            "before": self.texts,
            "run": run.model_dump(mode="json"),
        }

        def write() -> None:
            save_file(tensors, partial / "float.safetensors")
            with (partial / "self.jsonl").open("w") as file:
                for sample in self_text:
                    print(json.dumps({"input_ids": sample.table[0].tolist()}), file=file)

        with publishing(folder) as partial:
            collectives.on_lead(write)
            write_manifest(partial, record)

    @classmethod
    def recall(cls, folder: Path, matmul: Matmul) -> "tuple[Baseline, Corpus, Identity] | None":
        """What `store` wrote, if it is whole."""
        with suppress(Damaged):
            record, tensors = read_manifest(folder), load_file(folder / "float.safetensors")
            with (folder / "self.jsonl").open() as file:
                text = Corpus(Sample.of(json.loads(line)["input_ids"]) for line in file)
            head = tensors.pop("weight"), tensors.pop("bias", None), Shaping(**record["shaping"]), matmul
            predictions = [Prediction(tensors[f"hidden.{index}"], *head) for index in range(len(tensors))]
            rounded = record["ptq"] and Score(**record["ptq"])
            baseline = cls(Score(**record["float"]), predictions, record.get("before", []), rounded)
            return baseline, text, Identity.model_validate(record["run"])
        return None
