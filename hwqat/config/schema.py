"""The sections that recipes build their configs from. Each docstring is its key's documentation."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from hwqat.config.text import parse_yaml
from hwqat.config.values import (
    bits_per_parameter,
    byte_size,
    file_size,
    layer_scheme,
    scheme_name,
    target_name,
)
from hwqat.errors import UserError

if TYPE_CHECKING:
    from hwqat.grids.scheme import Scheme

SELF = "self"
MOST_SIZES = 16


def _listed(value: object) -> object:
    """An override is text, so `[a, b]` has yet to become a list."""
    return parse_yaml(value, value) if isinstance(value, str) and value.startswith("[") else value


def _names(value: object) -> object:
    value = _listed(value)
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [] if value is None else value


def _short_dtype(value: object) -> object:
    return {"float32": "fp32", "bfloat16": "bf16"}.get(str(value).lower(), value)


def _not_yes_or_no(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _one_or_several(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Check a value, or each in a list of them. A list of one is that value."""
    if not isinstance(value := _listed(value), list):
        return validate(value)
    if not 0 < len(value) <= MOST_SIZES or any(isinstance(one, list | None) for one in value):
        raise ValueError(f"should be one value, or a list of up to {MOST_SIZES}")
    values = sorted({validate(one) for one in value})
    return values if values[1:] else values[0]


Count = Annotated[int, Field(ge=0), BeforeValidator(_not_yes_or_no)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_not_yes_or_no)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[str], BeforeValidator(_names)]
Sources = Annotated[Name | list[Name] | None, BeforeValidator(_listed)]
SchemeName = Annotated[str, BeforeValidator(scheme_name)]
FileSize = Annotated[ByteSize, Field(gt=0), BeforeValidator(file_size)]
Bits = Annotated[float, Field(gt=0, le=64), BeforeValidator(bits_per_parameter)]
Memory = Annotated[ByteSize, Field(gt=0), BeforeValidator(byte_size)]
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
    """The column that holds an Alpaca row's optional input."""
    output: str | None = None
    """The column that holds an Alpaca row's output."""
    chosen: str | None = None
    """The column that holds the better response."""
    rejected: str | None = None
    """The column that holds the worse response."""
    input_ids: str | None = None
    """The column that holds token ids."""
    labels: str | None = None
    """The column that holds the unshifted labels of those tokens."""
    images: str | None = None
    """The column that holds a row's image, or a list of them."""


def _has_content(template: str) -> str:
    if "{content}" not in template:
        raise ValueError("should hold {content}, where the turn's own text goes")
    return template


Template = Annotated[str, AfterValidator(_has_content)]


class Templates(Section):
    system: Template | None = None
    """Text to wrap each system message in. {content} stands for the message."""
    user: Template | None = None
    """Text to wrap each user turn in. {content} stands for the turn."""
    assistant: Template | None = None
    """Text to wrap each assistant turn in. {content} stands for the turn."""


class EvalData(Section):
    eval: Sources = None
    """Data to measure on: a file, a folder, a hub data set, `self`, or a list of these."""
    format: Literal["auto"] | RowFormat = "auto"
    """The format of the rows. auto recognises it from their columns."""
    columns: Columns = Columns()
    """Your names for the columns, where they are not the usual ones."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a row. null means 256 for .txt files and `self`, and 2048 for other data."""
    system: str | None = None
    """A system message for every conversation, in place of any that it has."""
    templates: Templates = Templates()
    alpaca_prompt: bool = False
    """Format Alpaca rows as Stanford Alpaca did, with its preamble and headings."""
    train_on_input: bool = False
    """Include the user's turns in the loss, as well as the assistant's."""
    image_dir: Name | None = None
    """The folder that relative image paths start in. null tries the data's folder, then the current one."""
    image_options: Names = []
    """Settings for the model's image processor, as in `do_image_splitting=false`."""
    max_eval_tokens: Positive | None = 4096
    """Measure on about this many tokens, spread evenly over the data. null measures on all of it."""


class TrainData(EvalData):
    train: Sources = None
    """Data to train on, given like data.eval. Without data.eval, up to a tenth of it is held out."""
    packed: bool = False
    """Fill each row with several samples, which do not attend to each other."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    self_rows: Positive | None = None
    """How many `self` rows are written for training. null means what train.steps reads, or else 128."""


class Kernels(Section):
    kernels: Literal["auto", "reference"] = "auto"
    """auto uses the backend's kernels and matmul if they pass the self-check. reference never uses them."""


class Quantization(Kernels):
    scheme: SchemeName | None = None
    """How weights are stored, such as w4a8, w4a16, w8a8, fp8, q4_k_m or mlx4. docs/schemes.md has all."""
    size: Annotated[FileSize | list[FileSize] | None, WrapValidator(_one_or_several)] = None
    """A size limit for the weight files, such as 90MB. hwqat chooses each layer's scheme to meet it. A list,
    such as [75MB,90MB], makes one model for each."""
    bits: Annotated[Bits | list[Bits] | None, WrapValidator(_one_or_several)] = None
    """The same limit as quant.size, or a list of them, given in bits per parameter."""
    serve_memory: Memory | None = None
    """The memory that will serve the model, such as 8GB. The size is what the runtime's cache and buffers
    leave of it."""
    serve_context: Positive | None = None
    """The tokens that this cache holds. null means 8192, or the model's context if that is shorter."""
    group_size: Positive | None = None
    """How many weights share a scale. null means 32 up to 6 bits, a whole row at 8, and 64 for MLX."""
    symmetric: bool = True
    """false gives each group of weights a zero point as well."""
    layers: Annotated[list[Annotated[str, AfterValidator(layer_scheme)]], BeforeValidator(_names)] = []
    """Other schemes for some layers, as in `down_proj=w8a16`. Of two patterns that match, the later wins."""
    embedding: Literal["auto", "float", "int8", "int4"] = "auto"
    """How the embedding and head are stored. auto quantizes them only under llama.cpp and MLX schemes."""
    kv_cache: Literal["fp8"] | None = None
    """fp8 rounds keys and values as vLLM's cache does, with a calibrated scale for each head."""
    init: Literal["auto", "rtn", "calibrated"] = "auto"
    """How the codes start. rtn rounds to nearest, and calibrated fits them to data. auto prefers that."""
    calibration_tokens: Positive | None = None
    """Tokens to calibrate on. null means 4096, or more with a budget, below 4 bits or for wide models."""
    positive_scales: bool = False
    """Keep the scales positive and in bf16, which is all that ExecuTorch's XNNPACK takes."""
    skip: Names = []
    """Layers to leave in float: parts of names (`down_proj`, `layers.0`) or wildcard patterns."""

    def main_scheme(self) -> "Scheme":
        """As the table of schemes has it, without the other settings."""
        from hwqat.grids.schemes import GRIDS, MIXES

        if self.scheme is None:
            raise UserError("This recipe needs a quant.scheme.")
        return GRIDS[MIXES.get(self.scheme, self.scheme)].scheme

    @property
    def budget_key(self) -> str | None:
        return next(iter(self._budget_keys), None)

    @property
    def _budget_keys(self) -> list[str]:
        return [f"quant.{name}" for name in ("size", "bits", "serve_memory") if getattr(self, name)]

    def layer_schemes(self) -> list[tuple[str, str]]:
        return [(pattern, name) for pattern, _, name in (entry.rpartition("=") for entry in self.layers)]

    @model_validator(mode="after")
    def _needs_scheme(self) -> Self:
        changed = self.model_dump(exclude_defaults=True, exclude={"kernels"})
        as_in_float = ("learn", "weights"), ("backward", "exact")
        changed = {key: value for key, value in changed.items() if (key, value) not in as_in_float}
        if self.scheme is None and changed:
            raise ValueError(f"quant.{next(iter(changed))} has no effect without a quant.scheme")
        if len(keys := self._budget_keys) > 1:
            raise ValueError(f"{keys[0]} and {keys[1]} set the same limit, so give one of them")
        if self.serve_context and not self.serve_memory:
            raise ValueError("quant.serve_context has no effect without quant.serve_memory")
        return self


class TrainedQuantization(Quantization):
    start_step: Count = 0
    """Steps to train in float before quantization starts."""
    backward: Literal["auto", "exact", "int8"] = "auto"
    """How gradients are computed. exact uses the run's dtype. auto rounds their operands to int8 in groups
    if that is faster, except under dtype=fp32. int8 uses integers for w4a8 and w8a8 layers in any dtype."""
    learn: Literal["auto", "weights", "scales", "units", "gains"] = "auto"
    """What is trained. All but weights keep the codes fixed: scales trains each group's scale, units a factor
    for each block of scales, and gains one for each row. The first two also train norms and biases."""
    keep_codes: bool = True
    """Quantize each weight once a step. false saves a byte a weight, and quantizes it in every pass."""

    @property
    def rounds_gradients(self) -> bool:
        """Whether gradients may be less exact than the dtype."""
        return bool(self.scheme) and self.backward != "exact"


class Lora(Section):
    rank: Positive = 16
    """The adapters' rank."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """An adapter is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapters' input."""
    targets: Names = []
    """Layers to adapt, named as in quant.skip. Empty means all linear layers except the head and towers."""
    dora: bool = False
    """Learn each row's magnitude separately from its direction (DoRA)."""
    quantize_base: bool = False
    """Keep the frozen weights in 4 bits (QLoRA)."""


class Train(Section):
    steps: Positive | None = None
    """Optimizer steps, which override train.epochs. Calibrated QAT on `self` takes 8 from 4 bits up, and
    below that as many as read calibration's number of rows."""
    epochs: Positive = 1
    """Passes over the data."""
    steps_per_epoch: Positive | None = None
    """End each epoch after at most this many steps."""
    batch_size: Positive = 2
    """Rows in a micro-batch, on each device."""
    grad_accum: Positive = 1
    """Micro-batches in a step."""
    clip_grad_norm: Annotated[float, Field(gt=0)] | None = None
    """Scale the gradients down to this norm."""
    eval_every: Positive | None = None
    """Steps between measurements of the held-out loss, which is then also measured at the end."""
    save_every: Count | None = None
    """Steps between checkpoints. null saves every 15 minutes, and 0 saves only when the run is stopped."""
    keep_last: Positive = 2
    """How many checkpoints to keep. An old one is removed only after the new one is complete."""
    master_weights: bool = True
    """Keep fp32 weights under dtype=bf16. false trains in bf16 alone, with stochastic rounding."""
    targets: Names = []
    """Parts to train if there are no adapters, named as in quant.skip. Empty means all but the towers."""
    teacher_top_k: Positive | None = None
    """Store this many of the teacher's likeliest tokens on disk, and train without holding the teacher."""
    activation_checkpointing: bool = False
    """Save memory by computing each block again in the backward pass."""
    activation_offloading: bool = False
    """Keep what the backward pass needs in host memory."""


class Optimizer(Section):
    name: Literal[
        "adamw", "adam", "sgd", "adamw-8bit", "adamw-4bit", "adamw-fp8", "adam-8bit", "adam-4bit", "adam-fp8"
    ] = "adamw"
    """adamw, adam or sgd. Add -8bit, -4bit or -fp8 to the first two to quantize their state."""
    lr: Annotated[float, Field(ge=0)] | None = None
    """The peak learning rate. null chooses one that suits the recipe and its objective."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """The weight decay, which applies to every trained parameter."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(_names)] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """Adam's epsilon."""
    momentum: Fraction = 0.0
    """SGD's momentum."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate falls to zero after the warm-up."""
    warmup_steps: Count | None = None
    """Steps over which the learning rate rises. null means a twentieth of the run."""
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
    """Steps to skip in each cycle."""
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
    """A hub name, or the folder of a model, an adapter or an earlier run."""
    revision: Name | None = None
    """The branch, tag or commit of a hub `model`. null means main."""
    base: Name | None = None
    """If `model` is an adapter, the float model to use instead of the one that the adapter names."""
    output_dir: Name | None = None
    """The output folder. null means outputs/RECIPE, or no folder if the recipe makes no model."""
    seed: Annotated[Count, Field(lt=2**63)] = 0
    """Fixes the data order, the initial adapters, dropout and sampling."""
    dtype: Annotated[Literal["auto", "fp32", "bf16", "int16"], BeforeValidator(_short_dtype)] = "auto"
    """The type to compute in. auto takes the backend's fastest safe one. int16 keeps tensors in fp32, and
    rounds the operands of large products to 16-bit integers."""
    trust_remote_code: bool = False
    """Let the model run Python code of its own."""
    quant: Kernels = Kernels()


class InferenceConfig(RunConfig):
    """What the recipes that only run a model take."""

    adapter: Name | None = None
    """A PEFT adapter to merge into the model."""


class TaskConfig(RunConfig):
    """What the recipes that can run lm-eval take."""

    tasks: Names = []
    """lm-eval tasks, by name or YAML file, or a folder of task files to run them all."""
    include_path: Name | None = None
    """A folder of your own task files, from which `tasks` may name some."""
    limit: Positive | None = None
    """Examples of each task at most."""
    chat: bool = False
    """Put lm-eval's prompts in the model's chat template."""


class MakingConfig(TaskConfig):
    """What the recipes that make a model take."""

    target: Annotated[str, BeforeValidator(target_name)] = "transformers"
    """The runtime to make the model for: transformers, llama.cpp (also gguf or ollama), vllm, mlx or
    executorch. It sets the default scheme and the file that is written."""
    max_memory: Memory | None = None
    """The most memory that the run may use on each device, such as 6GB. null means what the device has."""
    report_samples: Count = 2
    """How many held-out rows the model continues for the report, both before and after the run. 0 also
    leaves out the answers that are sampled below 4 bits, to count those that never end."""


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
