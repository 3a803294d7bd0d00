"""`report.json`. A field that does not apply to a run is left out of the file."""

import builtins
from typing import Literal

from pydantic import BaseModel, ConfigDict, model_serializer

Stage = Literal["ptq", "calibrated", "trained"]
TaskScores = dict[str, dict[str, float]]
"""lm-eval's metrics, by task."""
EXACT_MATCH = "exact match"
FINETUNED = "-finetuned"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class PlanRecord(Record):
    decisions: dict[str, str]
    notes: list[str]


class Speed(Record):
    tokens: int
    seconds: float
    tokens_per_second: float
    steps: int | None = None
    bytes_per_second: float | None = None
    peak_memory_bytes: int | None = None


class Layer(Record):
    name: str
    scheme: str
    """A scheme's name, or the dtype of a float layer."""
    parameters: int
    bytes: int
    error: float | None = None
    """How far rounding moves the final weight, against its norm."""


class Score(Record):
    perplexity: float
    kl: float | None = None
    """From the float model, in nats a token."""
    bytes: int
    top1: float | None = None
    """The share of tokens where the likeliest next one is the float model's."""
    exact_match: float | None = None
    """The share of the held-out answers that greedy decoding gets right."""
    exact_match_error: float | None = None
    """Its standard error."""


class Estimate(Record):
    """The KL that calibration is expected to reach at a size, from the weights that have a choice."""

    bytes: int
    kl: float


class BitAllocation(Record):
    """How a budget was spent. Checkpoints hold it."""

    schemes: dict[str, str]
    """The name of each choice's option, under its first key."""
    estimates: list[Estimate] = []


class Experts(Record):
    """Of the quantized mixtures, over all blocks."""

    total: int = 0
    unreached: int = 0
    """Calibration sent them no token, so they were rounded by their weights alone."""

    def __add__(self, other: "Experts") -> "Experts":
        return Experts(total=self.total + other.total, unreached=self.unreached + other.unreached)


class Quality(Record):
    data: str
    tokens: int
    answers: int | None = None
    """How many rows the exact match is measured on."""
    float: Score | None = None
    ptq: Score | None = None
    calibrated: Score | None = None
    trained: Score | None = None
    """Only if that is not the result."""
    result: Score
    shipped: Stage | None = None
    """Which model the result is."""
    recovered: builtins.float | Literal["undefined"] | None = None

    def rows(self) -> list[tuple[str, Score]]:
        named = {"float": self.float, "round-to-nearest": self.ptq, "calibrated": self.calibrated}
        named |= {"trained": self.trained, "result": self.result}
        return [(name, score) for name, score in named.items() if score]


class Continuation(Record):
    prompt: str
    before: str | None = None
    after: str


class Mistake(Record):
    """A held-out row that the source answers rightly and the result does not."""

    prompt: str
    expected: str
    answer: str


class Change(Record):
    """A share of right answers, for the source and for the result."""

    name: str
    before: float
    after: float
    error: float
    """The standard error of the difference."""


class Endings(Record):
    """Of a model's sampled answers."""

    answers: int
    looping: int
    unfinished: int
    """Those that had neither looped nor stopped when their room ran out."""


class AnswerEndings(Record):
    tokens: int
    """The room for a question and its answer."""
    float: Endings
    result: Endings


class TargetRecord(Record):
    name: str
    path: str
    bytes: int
    checked_by: str | None
    """What ran the file. It is written also when it is null."""
    notes: list[str] = []
    serve_context: int | None = None
    """The tokens for whose cache the size leaves room."""

    @model_serializer
    def _whole(self) -> dict[str, object]:
        return {key: value for key, value in self if value is not None or key == "checked_by"}


class Origin(Record):
    """What a model is called and comes from, in the terms of the hub's model cards."""

    name: str
    base_model: str | None = None
    """Its name on the hub, if that is known."""
    is_finetuned: bool = False
    """Whether it has learnt something that the base model had not."""
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    language: list[str] | None = None
    pipeline_tag: str = "text-generation"

    def finetuned(self) -> "Origin":
        name = f"{self.name.removesuffix(FINETUNED)}{FINETUNED}"
        return self.model_copy(update={"name": name, "is_finetuned": True})


class Description(Record):
    """What the model's card and the names of its published files say, beside the measurements."""

    origin: Origin
    label: str
    """The scheme or the file's type in one word, such as Q4_K_M."""
    prompt_format: str | None = None


class Results(Record):
    """What a recipe contributes."""

    model: str | None = None
    target: TargetRecord | None = None
    warnings: list[str] | None = None
    speed: Speed | None = None
    quality: Quality | None = None
    tasks: TaskScores | None = None
    float_tasks: TaskScores | None = None
    changes: list[Change] | None = None
    mistakes: list[Mistake] | None = None
    text: str | None = None
    samples: list[Continuation] | None = None
    endings: AnswerEndings | None = None
    quantized_share: float | None = None
    layers: list[Layer] | None = None
    estimates: list[Estimate] | None = None
    experts: Experts | None = None
    description: Description | None = None
    published: str | None = None
    """The folder to upload."""
    sizes: "dict[str, Results] | None" = None
    """Of a run with several sizes, smallest first, by the name of each one's folder."""
    stage_seconds: dict[str, float] | None = None
    """Of this start. What a resumed run had done before is not in it."""

    @property
    def learns(self) -> bool:
        """Whether the run trained the model to differ from its source, so that a KL says little."""
        return bool(self.speed and self.speed.steps and self.quality and self.quality.recovered is None)

    @property
    def bytes(self) -> int:
        """The size of the runtime's file, with its header and vocabulary, or else of the weights."""
        if self.target:
            return self.target.bytes
        return self.quality.result.bytes if self.quality else sum(one.bytes for one in self.layers or ())

    def bytes_of(self, score: Score) -> int:
        """Return the size to show for a model: that of its runtime's file if it has the result's schemes."""
        is_source = self.quality and score is self.quality.float
        return self.target.bytes if self.target and not is_source else score.bytes


class Heading(Record):
    format_version: Literal[1] = 1
    recipe: str
    backend: str
    plan: PlanRecord


class Report(Results, Heading):
    pass
