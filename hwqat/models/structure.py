"""The parts of a model, found once from the model itself and with no knowledge of its family."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hwqat.errors import UserError, suggestion
from hwqat.grids.layout import WeightLayout

Role = Literal["linear", "embedding", "experts"]
# transformers' subclasses whose own `forward` is only another way to take the same product.
PLAIN_SUBCLASSES = "FalconLinear", "ErgoLinearWithFP32Output"
MODALITY = re.compile(r"vision|visual|image|audio")
SCAN_PARAMETERS = "A_log", "dt_bias"  # the decay and the step size of Mamba and of gated DeltaNet
USUAL_GROUP = 32
STEERING = re.compile(r"(in_proj_)?(a|b|ba)(_proj)?|(x|dt|f_a|f_b|g_a|g_b)_proj")


@dataclass(frozen=True)
class ModelStructure:
    """Modules go by their names in the plain float model, and tensors by their keys in its state."""

    shapes: Mapping[str, torch.Size]
    """The shape of every tensor, in the model's order."""
    ties: Mapping[str, str]
    """For each key that is a second name of a tensor, its first."""
    buffers: frozenset[str]
    modules: tuple[str, ...]
    blocks: tuple[str, ...]
    """The language model's repeated layers."""
    linear: Mapping[str, type[nn.Module]]
    """Every linear layer but the head, with its class."""
    own_code: Mapping[str, type[nn.Module]]
    """Layers that derive from a linear one but may compute otherwise. They are never replaced or adapted."""
    embeddings: Mapping[str, type[nn.Module]]
    """The embedding and the head, with their classes. A head with its own code is a mere `nn.Module`."""
    embedding: str
    head: str
    """The head's name, or empty if there is none."""
    experts: tuple[str, ...]
    """The keys of the mixture-of-experts weights, which are stacks of (experts, out, in)."""
    transposed_experts: frozenset[str]
    """The keys of the experts that are stacks of (experts, in, out)."""
    routers: tuple[str, ...]
    """The modules that choose among experts."""
    towers: tuple[str, ...]
    """The parts that read no tokens, such as a vision encoder and its projector."""
    sensitive: tuple[str, ...]
    """Thin linear layers that steer a recurrence or gate a whole branch. Rounding them saves little."""
    is_recurrent: bool
    """Whether some blocks carry a state from token to token, by a scan or a convolution."""
    along_inputs: bool = False
    """Whether the groups of Conv1D layers run along their inputs, as llama.cpp needs."""
    for_llama_cpp: bool = False
    """Whether the run makes a file for llama.cpp, and so spares what that file could not hold quantized."""

    @classmethod
    def of(cls, model: Any) -> "ModelStructure":
        modules, state = dict(model.named_modules()), model.state_dict(keep_vars=True)
        names = {id(module): name for name, module in modules.items()}
        first_keys = {id(tensor): key for key, tensor in reversed(state.items())}
        embedding = names.get(id(model.get_input_embeddings()), "")
        around = [one for name, one in modules.items() if not name or _within(embedding, [name])]
        heads = (one.get_output_embeddings() for one in around if isinstance(one, PreTrainedModel))
        head = names.get(id(next((one for one in heads if one is not None), None)), "")
        kinds = {name: type(module) for name, module in modules.items() if name}
        towers = _towers(model, modules, embedding, head)
        language = {name: one for name, one in modules.items() if not _within(f"{name}.", towers)}
        stacks = (key for key, p in model.named_parameters() if _is_stack(modules[_owner(key)], key, p))
        experts = tuple(key for key in stacks if _owner(key) in language)
        counts = {_owner(key): len(state[key]) for key in experts}
        counts |= {name: len(one) for name, one in modules.items() if _is_expert_list(name, one)}
        routers = [router for name, count in counts.items() for router in _routers(modules, name, count)]
        own = {name: kind for name, kind in kinds.items() if has_own_code(modules[name])}
        kinds |= dict.fromkeys(own, nn.Module)
        linear = [name for name, kind in kinds.items() if issubclass(kind, nn.Linear | Conv1D)]
        blocks, mixers = _blocks(model, language), [name for name, one in language.items() if _scans(one)]
        width = state[f"{embedding}.weight"].shape[1] if f"{embedding}.weight" in state else 0
        convolutions = (name for name, one in language.items() if isinstance(one, nn.Conv1d))
        thin = (name for name in linear if name in language and _is_thin(name, modules, mixers, width))
        return cls(
            shapes={key: tensor.shape for key, tensor in state.items()},
            ties={key: first for key, tensor in state.items() if (first := first_keys[id(tensor)]) != key},
            buffers=frozenset(key for key, tensor in state.items() if not isinstance(tensor, nn.Parameter)),
            modules=tuple(modules),
            blocks=blocks,
            linear={name: kinds[name] for name in linear if name != head},
            own_code=own,
            embeddings={name: kind for name, kind in kinds.items() if name in (embedding, head)},
            embedding=embedding,
            head=head,
            experts=experts,
            transposed_experts=frozenset(key for key in experts if _is_transposed(modules[_owner(key)])),
            routers=tuple(dict.fromkeys(routers)),
            towers=towers,
            sensitive=tuple(thin),
            is_recurrent=any(_within(name, blocks) for name in (*mixers, *convolutions)),
        )

    @property
    def keys(self) -> list[str]:
        """The key of every tensor, with a tied one once."""
        return [key for key in self.shapes if key not in self.ties]

    @property
    def parameters(self) -> int:
        return sum(self.shapes[key].numel() for key in self.keys if key not in self.buffers)

    @property
    def tower_layers(self) -> list[str]:
        return [name for name in self.linear if self.is_in_tower(name)]

    def layout(self, key: str) -> WeightLayout:
        is_conv1d = key.endswith(".weight") and issubclass(self.linear.get(_owner(key), nn.Linear), Conv1D)
        inputs_first = is_conv1d or key in self.transposed_experts
        return WeightLayout(self.shapes[key], inputs_first, is_conv1d and not self.along_inputs)

    def width(self, key: str) -> int:
        """Return the length of the rows that a weight is quantized as."""
        return self.layout(key).rows_shape[1]

    @property
    def conv1d_layers(self) -> list[str]:
        return [name for name, kind in self.linear.items() if issubclass(kind, Conv1D)]

    def role(self, key: str) -> Role:
        """Return the role of a weight that can be quantized."""
        return "experts" if key in self.experts else "linear" if _owner(key) in self.linear else "embedding"

    def blocks_of(self, model: nn.Module) -> list[nn.Module]:
        return [model.get_submodule(name) for name in self.blocks]

    def rounds_input(self, name: str) -> bool:
        """Return whether that module multiplies its input by a matrix, so that a runtime may round it."""
        return name == self.head or name in self.linear

    def is_in_block(self, name: str) -> bool:
        return _within(name, self.blocks)

    def is_in_tower(self, name: str) -> bool:
        return _within(f"{name}.", self.towers)

    def selects(self, name: str, patterns: Iterable[str]) -> bool:
        """Return whether a pattern matches. It reaches into a tower only if it names that: `q_proj` won't."""
        towers = [one.rpartition(".")[2] for one in self.towers if _within(f"{name}.", [one])]
        return matches(name, (one for one in patterns if all(part in one.split(".") for part in towers)))

    def check_patterns(self, key: str, patterns: Sequence[str], names: Sequence[str]) -> None:
        """Refuse any pattern that matches none of the `names`."""
        for pattern in patterns:
            if any(matches(name, [pattern]) for name in names):
                continue
            if kept := [name for name in (*self.routers, *self.own_code) if matches(name, [pattern])]:
                cause = "is a router or has code of its own, and stays as it is"
                raise UserError(f"{key}: {pattern} matches {kept[0]}, which {cause}. Leave it out.")
            endings = {name.rpartition(".")[2] for name in names}
            raise UserError(f"{key}: {pattern} matches no layer. {suggestion(pattern, endings)}")


def has_own_code(module: nn.Module) -> bool:
    """Return whether a module derives from a linear layer, and has another `forward` or more tensors."""
    kind = type(module)
    if not isinstance(module, nn.Linear | Conv1D):
        return False
    is_known = kind.__name__ in PLAIN_SUBCLASSES and kind.__module__.startswith("transformers")
    is_plain = is_known or kind.forward in (nn.Linear.forward, Conv1D.forward)
    tensors = {key.partition(".")[0] for key in module.state_dict()}
    return not (is_plain and tensors <= {"weight", "bias", "weight_rounding"})


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern, with or without wildcards, covers whole dotted parts of `name`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _towers(model: Any, modules: dict[str, nn.Module], embedding: str, head: str) -> tuple[str, ...]:
    """Return the inner models without the embedding, and in a wrapper all outside its language model."""
    inner = [name for name, one in modules.items() if name and isinstance(one, PreTrainedModel)]
    around = [name for name in inner if _within(embedding, [name])]
    is_wrapper = model.config.get_text_config() is not model.config
    is_multimodal = any(MODALITY.search(key) for key in vars(model.config))

    def is_tower(name: str) -> bool:
        if any(_within(f"{layer}.", [name]) for layer in (embedding, head)):
            return False
        is_outside = is_wrapper and around and not _within(name, around[:2][-1:])
        is_named = is_multimodal and MODALITY.search(name) and not re.search(r"\.\d", name)
        has_weights = next(modules[name].parameters(), None) is not None
        return bool(has_weights and (name in inner or is_outside or is_named))

    return _outermost(name for name in modules if name and is_tower(name))


def _scans(module: nn.Module) -> bool:
    return any(name in module._parameters for name in SCAN_PARAMETERS)


def _is_thin(name: str, modules: dict[str, nn.Module], mixers: Sequence[str], width: int) -> bool:
    """Return whether a layer gives one number, is narrower than a group, or steers a scan."""
    outputs, inputs = modules[name].get_parameter("weight").shape
    is_steering = _within(name, mixers) and bool(STEERING.fullmatch(name.rpartition(".")[2]))
    return is_steering or outputs == 1 or inputs < min(USUAL_GROUP, width)


def _is_transposed(experts: nn.Module) -> bool:
    return getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts")


def _blocks(model: Any, modules: dict[str, nn.Module]) -> tuple[str, ...]:
    """Return the members of the lists of whole layers, preferring lists as long as the config says."""
    lists = {name: one for name, one in modules.items() if isinstance(one, nn.ModuleList)}
    stacks = _outermost(name for name, one in lists.items() if any(list(member.children()) for member in one))
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    main = [name for name in stacks if len(lists[name]) == depth] or stacks
    return tuple(f"{name}.{number}" for name in main for number in range(len(lists[name])))


def _is_stack(owner: nn.Module, key: str, weight: Tensor) -> bool:
    return weight.ndim == 3 and min(weight.shape) > 1 and "expert" in f"{key} {type(owner).__name__}".lower()


def _is_expert_list(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict) and name.endswith("experts")


def _routers(modules: dict[str, nn.Module], experts: str, count: int) -> list[str]:
    """Return the modules beside the experts that have a matrix with a row for each of them."""
    mixture = _owner(experts)
    weights = [(_owner(key), weight) for key, weight in modules[mixture].named_parameters(mixture)]
    found = [name for name, x in weights if x.shape[:-1] == (count,) and not _within(f"{name}.", [experts])]
    # A shared expert may happen to be as wide as there are experts.
    return [name for name in found if re.search(r"router|\bgate\b", name.removeprefix(mixture))] or found


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _within(name: str, outer: Iterable[str]) -> bool:
    return any(name.startswith(f"{one}.") for one in outer)


def _outermost(names: Iterable[str]) -> tuple[str, ...]:
    found: list[str] = []
    for name in names:  # a module comes before those inside it
        if not _within(name, found):
            found.append(name)
    return tuple(found)
