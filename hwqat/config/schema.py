"""The sections that recipes build their configs from. Each docstring is its key's documentation."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator

from hwqat.config.text import parse_yaml
from hwqat.errors import UserError, suggestion
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import GRIDS, MIXES

SELF = "self"
SCHEME_ALIASES = {"8da4w": "w4a8", "4w": "w4a16"}  # torchtune's names


def _listed(value: object) -> object:
    """An override is text, so `[a, b]` has yet to become a list."""
    return parse_yaml(value, value) if isinstance(value, str) and value.startswith("[") else value


def _names(value: object) -> object:
    value = _listed(value)
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [] if value is None else value


def _scheme_name(written: object) -> str:
    name = SCHEME_ALIASES.get(str(written), str(written).lower())  # llama.cpp writes its types in capitals
    if name not in GRIDS | MIXES:
        raise ValueError(f"{written} is no scheme. {suggestion(name, GRIDS | MIXES)}".removesuffix("."))
    return name


def _layer_scheme(entry: str) -> str:
    pattern, _, written = (part.strip() for part in entry.rpartition("="))
    if not pattern:
        raise ValueError(f"{entry} should be PATTERN=SCHEME, as in down_proj=w8a16")
    if (name := _scheme_name(written)) in MIXES:
        raise ValueError(f"{name} is a mix for a whole model. A layer takes one type, such as {MIXES[name]}")
    return f"{pattern}={name}"


def _one_size(value: object) -> object:
    """pydantic would read just the start of 1,500MB."""
    if not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", str(value)):
        raise ValueError("should be one number and a unit, as in 1500MB or 1.5GB")
    return value


def _not_yes_or_no(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Count = Annotated[int, Field(ge=0), BeforeValidator(_not_yes_or_no)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_not_yes_or_no)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[str], BeforeValidator(_names)]
Sources = Annotated[Name | list[Name] | None, BeforeValidator(_listed)]
SchemeName = Annotated[str, BeforeValidator(_scheme_name)]
RowFormat = Literal["text", "chat", "alpaca", "prompt-response", "preference", "tokens"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


class Columns(Section):
    text: str | None = None
    """The column that holds plain text."""
    messages: str | None = None
    """The column that holds a conversation."""
    system: str | None = None
    """The column that holds a system message."""
    prompt: str | None = None
    """The column that holds a prompt."""
    response: str | None = None
    """The column that holds the response to learn."""
    instruction: str | None = None
    """The column that holds an Alpaca instruction."""
    input: str | None = None
    """The column that holds its optional input."""
    output: str | None = None
    """The column that holds its output."""
    chosen: str | None = None
    """The column that holds the better response."""
    rejected: str | None = None
    """The column that holds the worse response."""
    input_ids: str | None = None
    """The column that holds token ids."""
    labels: str | None = None
    """The column that holds their unshifted labels."""
    images: str | None = None
    """The column that holds a row's image, or a list of them."""


def _has_content(template: str) -> str:
    if "{content}" not in template:
        raise ValueError("should hold {content}, where the turn's own text goes")
    return template


Template = Annotated[str, AfterValidator(_has_content)]


class Templates(Section):
    system: Template | None = None
    """Text around each system message, with {content} in its place."""
    user: Template | None = None
    """The same for each of the user's turns."""
    assistant: Template | None = None
    """The same for each of the assistant's."""


class EvalData(Section):
    eval: Sources = None
    """Data to measure on: a file, a folder, a hub data set, `self`, or a list of these."""
    format: Literal["auto"] | RowFormat = "auto"
    """What a row holds. auto goes by its columns."""
    columns: Columns = Columns()
    """Your names for the columns, where they are not the usual ones."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """Tokens in a row at most. null: blocks of 256 for .txt and `self`, up to 2048 for other rows."""
    system: str | None = None
    """A system message for every conversation, in place of any that it has."""
    templates: Templates = Templates()
    alpaca_prompt: bool = False
    """Word Alpaca rows as Stanford Alpaca did, with its preamble and headings."""
    train_on_input: bool = False
    """Count the user's turns as well as the assistant's."""
    image_dir: Name | None = None
    """Where the images' relative paths start. null: the data file's folder, or else the working one."""
    image_options: Names = []
    """Settings for the model's image processor, as in `do_image_splitting=false`."""
    max_eval_tokens: Positive | None = 4096
    """Measure on about this many tokens, spread evenly over the data. null: on all."""


class TrainData(EvalData):
    train: Sources = None
    """Data to train on, given like data.eval. Without data.eval, up to a tenth of it is held out."""
    packed: bool = False
    """Fill each row with several samples, which do not attend to each other."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    self_rows: Positive | None = None
    """Rows that the model writes for `self`. null: as many as train.steps reads, or else 128."""


class Kernels(Section):
    kernels: Literal["auto", "reference"] = "auto"
    """auto takes the backend's kernels and matmul where they pass their self-check. reference takes none."""


class Quantization(Kernels):
    scheme: Annotated[
        SchemeName | None, Field(description=f"{', '.join(GRIDS | MIXES)}. 8da4w is w4a8, and 4w is w4a16.")
    ] = None
    size: Annotated[ByteSize, Field(gt=0), BeforeValidator(_one_size)] | None = None
    """The most that the weight files may take, as in 90MB or 4.2GB. hwqat gives each layer its scheme."""
    bits: Annotated[float, Field(gt=0, le=64), BeforeValidator(_not_yes_or_no)] | None = None
    """The same limit, in bits for each parameter."""
    group_size: Positive | None = None
    """Weights that share a scale. null: 32 up to 6 bits, a whole row at 8, and 64 for MLX's schemes."""
    symmetric: bool = True
    """false gives each group of weights a zero point as well."""
    layers: Annotated[list[Annotated[str, AfterValidator(_layer_scheme)]], BeforeValidator(_names)] = []
    """Other schemes for some layers, as in `down_proj=w8a16`. Of two patterns that match, the later wins."""
    embedding: Literal["auto", "float", "int8", "int4"] = "auto"
    """The embedding and the head. auto: quantized under llama.cpp's and MLX's schemes, else float."""
    init: Literal["auto", "rtn", "calibrated"] = "auto"
    """The first codes: rtn rounds to nearest, calibrated fits them to data. auto calibrates where it can."""
    calibration_tokens: Positive | None = None
    """Tokens to calibrate on. null: 16384 (twice that with a budget), or 4 an input of the widest layer."""
    positive_scales: bool = False
    """Keep the scales positive and in bf16, which is all that ExecuTorch's XNNPACK takes."""
    skip: Names = []
    """Layers to leave in float: parts of names (`down_proj`, `layers.0`) or wildcard patterns."""

    def main_scheme(self) -> Scheme:
        """As the table of schemes has it, without the other settings."""
        if self.scheme is None:
            raise UserError("This recipe needs a quant.scheme.")
        return GRIDS[MIXES.get(self.scheme, self.scheme)].scheme

    @property
    def budget_key(self) -> str | None:
        return "quant.size" if self.size else "quant.bits" if self.bits else None

    def layer_schemes(self) -> list[tuple[str, str]]:
        return [(pattern, name) for pattern, _, name in (entry.rpartition("=") for entry in self.layers)]

    @model_validator(mode="after")
    def _needs_scheme(self) -> Self:
        changed = self.model_dump(exclude_defaults=True, exclude={"kernels"})
        changed = {key: value for key, value in changed.items() if (key, value) != ("learn", "weights")}
        if self.scheme is None and changed:
            raise ValueError(f"quant.{next(iter(changed))} has no effect without a quant.scheme")
        if self.size and self.bits:
            raise ValueError("quant.size and quant.bits set the same limit, so give one of them")
        return self


class TrainedQuantization(Quantization):
    start_step: Count = 0
    """Steps to train in float before quantization starts."""
    backward: Literal["exact", "int8"] = "exact"
    """int8 takes the gradients of w4a8 and w8a8 layers in integers too: faster, unbiased, and noisier."""
    learn: Literal["auto", "weights", "scales", "gains"] = "auto"
    """What is trained. Over fixed codes, scales trains the scales, norms and biases, and gains trains one
    factor for each row. auto is gains in the default run of 8 steps, and otherwise weights."""
    keep_codes: bool = True
    """Quantize each weight once a step. false saves a byte a weight, and quantizes it in every pass."""


class Lora(Section):
    rank: Positive = 16
    """The adapters' rank."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """An adapter is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapters' input."""
    targets: Names = []
    """Layers to adapt, named as in quant.skip. Empty: every linear layer but the head and the towers'."""
    dora: bool = False
    """Learn each row's length apart from its direction (DoRA)."""
    quantize_base: bool = False
    """Keep the frozen weights in 4 bits (QLoRA)."""


class Train(Section):
    steps: Positive | None = None
    """Optimizer steps, which win over train.epochs. Calibrated QAT on `self` takes 8 from 4 bits up."""
    epochs: Positive = 1
    """Passes over the data."""
    steps_per_epoch: Positive | None = None
    """End each epoch after at most so many steps."""
    batch_size: Positive = 2
    """Rows in a micro-batch, on each device."""
    grad_accum: Positive = 1
    """Micro-batches in a step."""
    clip_grad_norm: Annotated[float, Field(gt=0)] | None = None
    """Scale the gradients down to this norm."""
    eval_every: Positive | None = None
    """Log the held-out loss every so many steps, and after the last."""
    save_every: Count | None = None
    """Checkpoint every so many steps, and after the last. null: every 15 minutes. 0: only if stopped."""
    keep_last: Positive = 2
    """Checkpoints to keep. An old one goes only once the new one is whole."""
    master_weights: bool = True
    """Keep fp32 weights under dtype=bf16. false trains in bf16 alone, with stochastic rounding."""
    targets: Names = []
    """Parts to train, named as in quant.skip, when there are no adapters. Empty: all but the towers."""
    teacher_top_k: Positive | None = None
    """Store so many of the teacher's likeliest tokens on disk, and train without it. null: keep it."""
    activation_checkpointing: bool = False
    """Save memory by computing each block again in the backward pass."""
    activation_offloading: bool = False
    """Keep what the backward pass needs in host memory."""


class Optimizer(Section):
    name: Literal[
        "adamw", "adam", "sgd", "adamw-8bit", "adamw-4bit", "adamw-fp8", "adam-8bit", "adam-4bit", "adam-fp8"
    ] = "adamw"
    """adamw, adam or sgd. The first two with -8bit, -4bit or -fp8 keep their state at that size."""
    lr: Annotated[float, Field(ge=0)] | None = None
    """The peak learning rate. null: one that suits the recipe and its objective."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Applied to every trained parameter."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(_names)] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """Adam's epsilon."""
    momentum: Fraction = 0.0
    """SGD's momentum."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate falls to zero after the warm-up."""
    warmup_steps: Count | None = None
    """Steps over which the learning rate rises. null: a twentieth of the run."""
    fused: bool = True
    """Use the fused step where the backend has one."""
    in_backward: bool = False
    """Update each parameter as soon as its gradient is ready, so that gradients are never all held."""
    cpu_offload: bool = False
    """Keep gradients and optimizer state in host memory, and step there."""

    @model_validator(mode="after")
    def _fits_the_optimizer(self) -> Self:
        foreign = {"betas", "eps"} if self.name == "sgd" else {"momentum"}
        for key in self.model_dump(include=foreign, exclude_defaults=True):
            raise ValueError(f"optimizer.{key} has no effect on {self.name}")
        return self


class Sharding(Section):
    replicas: Positive = 1
    """Copies of the model, each sharded over its share of the ranks (HSDP)."""
    cpu_offload: bool = False
    """Keep each rank's shard of the weights, gradients and optimizer state in host memory."""


class Profiler(Section):
    enabled: bool = False
    """Write traces to profile/ in the output folder."""
    wait_steps: Count = 1
    """Steps to pass over in each cycle."""
    warmup_steps: Count = 1
    """Steps to trace and discard."""
    active_steps: Positive = 2
    """Steps to record."""
    cycles: Positive = 1
    """Traces to take."""
    record_shapes: bool = False
    """Record the shapes of each operator's inputs."""
    profile_memory: bool = False
    """Record allocations."""
    with_stack: bool = False
    """Record Python stacks."""


class RunConfig(Section):
    """What every recipe takes."""

    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub name, or a folder: a model's, an adapter's or an earlier run's."""
    revision: Name | None = None
    """The hub revision of `model`: a branch, a tag or a commit. null: main."""
    base: Name | None = None
    """The float model for a `model` that is an adapter, in place of the one that it names."""
    output_dir: Name | None = None
    """Where the results go. null: outputs/RECIPE for a recipe that makes a model, else nowhere."""
    seed: Annotated[Count, Field(lt=2**63)] = 0
    """Fixes the data order, the initial adapters, dropout and sampling."""
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    """The type to compute in. auto takes the backend's fastest safe one."""
    trust_remote_code: bool = False
    """Let the model run Python code of its own."""
    quant: Kernels = Kernels()


class InferenceConfig(RunConfig):
    """What the recipes that only run a model take."""

    adapter: Name | None = None
    """A PEFT adapter to merge into the model."""


class MakingConfig(RunConfig):
    """What the recipes that make a model take."""

    target: Literal["transformers", "llama.cpp", "vllm", "mlx", "executorch"] = "transformers"
    """The runtime. It sets the default scheme, and the run ends with its file."""
    max_memory: Annotated[ByteSize, Field(gt=0), BeforeValidator(_one_size)] | None = None
    """The most that the run may hold on each device, as in 6GB. null: what the device has."""
    report_samples: Count = 2
    """Held-out rows that the model continues, before and after, for the report."""


class TrainingConfig(MakingConfig):
    """What every training recipe takes."""

    compile: bool = False
    """Compile each block, where the backend can."""
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_names)] = []
    """Send the metrics to tensorboard or wandb as well."""
    data: TrainData = TrainData()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    sharding: Sharding = Sharding()
    profiler: Profiler = Profiler()

    @property
    def trained_quant(self) -> TrainedQuantization:
        """Its `quant` section, or one without a scheme if the recipe has none."""
        return self.quant if isinstance(self.quant, TrainedQuantization) else TrainedQuantization()
