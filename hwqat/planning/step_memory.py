"""The memory that training needs on each device, from the model's shapes alone, and how to need less."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from torch import Tensor

from hwqat.config.schema import TrainingConfig
from hwqat.distributed import world
from hwqat.layers.fixed_codes import FixedCodesLinear
from hwqat.layers.packed_attention import GROUP_TOKENS, takes_sample_mask
from hwqat.layers.qat_linear import QatLinear
from hwqat.models.prediction import LOGITS_AT_ONCE, MIN_TOKENS_AT_ONCE, LanguageModel
from hwqat.train.trainer import keeps_codes

# Of one moment, for each parameter: its code, and its share of a block's fp32 scale.
MOMENT_BYTES = {"8bit": 1 + 4 / 256, "fp8": 1 + 4 / 256, "4bit": 0.5 + 4 / 128}

# The field of `Choices` that each saver's key sets.
FIELDS = {
    "train.activation_checkpointing": "checkpointing",
    "quant.keep_codes": "keep_codes",
    "optimizer.name": "optimizer",
    "optimizer.in_backward": "in_backward",
    "train.batch_size": "batch_size",
    "train.grad_accum": "grad_accum",
    "optimizer.cpu_offload": "optimizer_on_host",
    "train.activation_offloading": "activations_on_host",
    "sharding.cpu_offload": "weights_on_host",
}
CHANGE_THE_RESULT = {"optimizer.name"}
Settings = dict[str, object]


@dataclass(frozen=True)
class Sizes:
    """Bytes of a model's parameters: of all, of its largest block, and of those in no block."""

    total: int
    block: int
    root: int

    @classmethod
    def of(cls, model: LanguageModel, trained_only: bool = False) -> "Sizes":
        def size(parameters: Iterable[Tensor]) -> int:
            return sum(p.nbytes for p in parameters if p.requires_grad or not trained_only)

        each = [size(block.parameters()) for block in model.structure.blocks_of(model.module)]
        total = size(model.module.parameters())
        return cls(total, max(each, default=0), total - sum(each))


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The settings that the estimate depends on."""

    shards: int
    batch_size: int
    grad_accum: int
    optimizer: str
    in_backward: bool
    checkpointing: bool
    activations_on_host: bool
    optimizer_on_host: bool
    weights_on_host: bool
    keep_codes: bool

    def under(self, settings: Mapping[str, Any]) -> "Choices":
        return replace(self, **{FIELDS[key]: value for key, value in settings.items()})


class Estimate:
    def __init__(
        self,
        config: TrainingConfig,
        model: LanguageModel,
        teacher: LanguageModel | None,
        row_length: int,
        sample_length: int | None = None,
        process: int = 0,
        host_room: float = inf,
    ) -> None:
        """Take a `model` and any `teacher` on the meta device. `sample_length` is the longest sample's.

        `process` is what the device holds before the run starts, and `host_room` the most that may be
        offloaded.
        """
        self._process, self._host_room = process, host_room
        self._config = config
        self._context = context = model.context
        self._model, structure = model.module, model.structure
        self._blocks = structure.blocks_of(model.module)
        self._head = model.module.get_submodule(structure.head).weight
        self._embedding = model.module.get_submodule(structure.embedding).weight
        self._row_length = row_length
        self._sample_length = sample_length or row_length
        self._weights, self._gradients = Sizes.of(model), Sizes.of(model, trained_only=True)
        self._teacher = Sizes.of(teacher) if teacher else Sizes(0, 0, 0)
        self._codes = sum(
            layer.weight.numel() * layer.kernels.grid.code_dtype.itemsize
            for layer in model.module.modules()
            if isinstance(layer, QatLinear) and not isinstance(layer, FixedCodesLinear)
        )
        self._is_host = context.backend.shares_host_memory
        away = not self._is_host
        self.chosen = Choices(
            shards=world.size() // config.sharding.replicas,
            batch_size=config.train.batch_size,
            grad_accum=config.train.grad_accum,
            optimizer=config.optimizer.name,
            in_backward=config.optimizer.in_backward,
            checkpointing=config.train.activation_checkpointing,
            activations_on_host=away and config.train.activation_offloading,
            optimizer_on_host=away and config.optimizer.cpu_offload,
            weights_on_host=away and config.sharding.cpu_offload,
            keep_codes=keeps_codes(config),
        )

    def parts(self, choices: Choices) -> dict[str, float]:
        """Return the bytes at the peak of a step, by what holds them."""
        weights, gradients, teacher, shards = self._weights, self._gradients, self._teacher, choices.shards
        resident = 0 if choices.weights_on_host else 1 / shards
        kept = 0.0 if choices.optimizer_on_host or choices.weights_on_host else 1 / shards
        held_gradients = gradients.total * kept
        if choices.in_backward:
            held_gradients = max(gradients.block, gradients.root) * kept
        passing = self._activations(choices) + self._loss(choices)
        if choices.grad_accum == 1:  # a block's gradients take the place of its activations
            held_gradients = max(0.0, held_gradients - self._activations(choices))
        parts = {
            "weights": weights.total * resident,
            "codes": self._codes * choices.keep_codes,
            "teacher": teacher.total * resident,
            "optimizer": self._state(choices.optimizer) * kept,
            "activations and gradients": passing + held_gradients,
            "the process": self._process,
        }
        if shards > 1 or choices.weights_on_host:
            # One block computes while the next arrives. Its gradients are copied once to be summed.
            parts["gathered"] = weights.root + teacher.root + 2 * weights.block + 2 * gradients.block
        return parts

    def on_host(self, choices: Choices) -> float:
        """Return the bytes that a step keeps on the host, beside a device with memory of its own."""
        gradients, held = self._gradients, 0.0
        if choices.weights_on_host or choices.optimizer_on_host:
            models = self._weights.total + self._teacher.total
            weights = models if choices.weights_on_host else gradients.total
            waiting = max(gradients.block, gradients.root) if choices.in_backward else gradients.total
            held = (weights + waiting + self._state(choices.optimizer)) / choices.shards
        kept = self._activations(replace(choices, activations_on_host=False))
        return held + kept - self._activations(choices)

    def _state(self, optimizer: str) -> float:
        return state_bytes(self._model, optimizer, self._config.optimizer.momentum)

    def _activations(self, choices: Choices) -> float:
        """Return the bytes kept for the backward pass: each matrix's input and output, and two norms'."""
        layers, width = self._blocks, self._embedding.shape[1]
        tokens = choices.batch_size * self._row_length
        matrices = sum(
            _sides(module)
            for name, module in (layers[0].named_modules() if layers else [])
            if ".lora_" not in name and not hasattr(module, "base_layer")
        )
        block = tokens * (matrices * self._context.dtype.itemsize + 4 * width * 4 + self._attention())
        each = 0 if choices.activations_on_host else tokens * width * 4 if choices.checkpointing else block
        return float(len(layers) * each + block)

    def _attention(self) -> float:
        """Return the bytes a token that a block keeps for its keys. torch's causal kernel keeps none."""
        config, itemsize = self._model.config.get_text_config(), self._context.dtype.itemsize
        keys = min(self._row_length, max(GROUP_TOKENS, self._sample_length))
        if takes_sample_mask(config, self._sample_length):  # a mask for each group of packed samples
            return min(keys, GROUP_TOKENS) * itemsize * self._config.data.packed
        if config._attn_implementation == "sdpa":  # a window's mask
            return keys * itemsize
        return keys * getattr(config, "num_attention_heads", 0) * (4 + itemsize)  # scores, and their softmax

    def _loss(self, choices: Choices) -> float:
        """Return the bytes of 3 chunks of logits, or 6 with a teacher, and of the head's gradient twice."""
        head = self._head
        tokens = min(
            choices.batch_size * self._row_length, max(MIN_TOKENS_AT_ONCE, LOGITS_AT_ONCE // len(head))
        )
        logits = (
            tokens * len(head) * 4 * (6 if self._teacher.total or self._config.train.teacher_top_k else 3)
        )
        cast = head.numel() * self._context.dtype.itemsize if head.dtype != self._context.dtype else 0
        return float(logits + cast + 2 * head.nbytes * head.requires_grad)

    def total(self, choices: Choices) -> float:
        return sum(self.parts(choices).values())

    def savers_to_fit(self, room: float, fixed: Collection[str]) -> Settings:
        """Return savers that leave the result alone, and set none of the `fixed` keys."""
        return self._pick(self.chosen, room, {*fixed, *CHANGE_THE_RESULT}, self._host_room)

    def host_bytes_to_fit(self, room: float, fixed: Collection[str]) -> float:
        """Return what savers would put on the host, if they are not taken because it is too small, or 0."""
        settings = self._pick(self.chosen, room, {*fixed, *CHANGE_THE_RESULT}, inf)
        return 0 if settings == self.savers_to_fit(room, fixed) else self.on_host(self.chosen.under(settings))

    def advice(self, choices: Choices, room: float) -> str:
        """Return a sentence on what else the user could change."""
        settings = self._pick(choices, room, (), self._host_room)
        needed = self.total(choices := choices.under(settings))
        advice = f"With {as_overrides(settings)} it needs about {needed / 1e9:.1f} GB." if settings else ""
        if needed <= room:
            return advice
        counts = (choices.shards << doublings for doublings in range(1, 8))
        enough = next((n for n in counts if self.total(replace(choices, shards=n)) <= room), None)
        more = f"Sharded over {enough} devices it would fit." if enough and not self._is_host else ""
        return f"{advice} {more} LoRA, or a lower data.max_seq_len, needs less.".replace("  ", " ").strip()

    def _pick(self, start: Choices, room: float, fixed: Collection[str], host_room: float) -> Settings:
        """Take savers, cheapest first and each if it saves a twentieth, until the run fits."""
        taken, needed = Settings(), self.total(start)
        for settings in self._savers(start):
            choices = start.under(taken | settings)
            is_open = not settings.keys() & fixed and not (choices.in_backward and choices.grad_accum > 1)
            is_open = is_open and self.on_host(choices) <= max(host_room, self.on_host(start))
            if is_open and needed > room and self.total(choices) < 0.95 * needed:
                taken, needed = taken | settings, self.total(choices)
        return taken

    def _savers(self, start: Choices) -> Iterator[Settings]:
        if self._model.supports_gradient_checkpointing:
            yield {"train.activation_checkpointing": True}
        yield {"quant.keep_codes": False}
        if start.optimizer in ("adam", "adamw"):
            yield {"optimizer.name": f"{start.optimizer}-8bit"}
        if not self._config.train.clip_grad_norm:
            yield {"optimizer.in_backward": True}
        rows = start.batch_size * start.grad_accum
        for size in (size for size in range(start.batch_size - 1, 0, -1) if rows % size == 0):
            yield {"train.batch_size": size, "train.grad_accum": rows // size}
        if not self._is_host:
            yield {"optimizer.cpu_offload": True}
            yield {"train.activation_offloading": True}
            if world.size() > 1:
                yield {"sharding.cpu_offload": True}


def state_bytes(model: Any, optimizer: str, momentum: float) -> float:
    """Return the bytes of the optimizer's state for the model's trained parameters."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    moments = bool(momentum) if optimizer == "sgd" else 2
    moment = MOMENT_BYTES.get(optimizer.partition("-")[2])
    return float(moments * sum(one.numel() * (moment or one.itemsize) for one in trained))


def _sides(module: Any) -> int:
    """Return the sum of the inputs and outputs of the module's matrix, if it has one."""
    if isinstance(module, QatLinear):
        return module.in_features + module.out_features
    shape = getattr(getattr(module, "weight", None), "shape", ())
    return sum(shape[-2:]) if len(shape) >= 2 else 0


def as_overrides(settings: Settings) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())
