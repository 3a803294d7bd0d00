"""An adapter that peft saved, and merging it so that the result computes what peft's own model does."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from hwqat.errors import UserError, first_few, is_machine_failure
from hwqat.models.spec import ModelSpec, quiet, untied
from hwqat.models.structure import has_own_code, matches
from hwqat.models.weights import Weights
from hwqat.sources.files import FORMS, read_tensors
from hwqat.sources.location import Location
from hwqat.sources.reading import reading
from hwqat.sources.unwrapped import are_unwrapped, retarget, wrapped_name, wrapper_paths

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
# These starts change the base weights, in a way that depends on data or on chance.
UNREPEATABLE = re.compile(r"corda|astra|loftq|lora_ga|pissa_niter_\d+")
# The keys with which Llama's config and its like give the layers of a part a bias, as lora_bias needs.
BIAS_FLAGS = {"attention_bias": ".self_attn.", "mlp_bias": ".mlp."}
PROBE_TOKENS = 8


class SavedAdapter:
    def __init__(self, location: Location) -> None:
        self.location, self.name = location, location.name
        if (file := location.file(CONFIG)) is None:
            raise UserError(f"{self.name} is no adapter, for it has no {CONFIG}.")
        with reading("adapter config", self.name):
            self.config = config = PeftConfig.from_pretrained(str(file.parent))
        if config.peft_type is None:
            raise UserError(f"The {CONFIG} of {self.name} has no peft_type. Save the adapter again.")
        config.inference_mode, kind = True, config.peft_type.value
        if config.is_prompt_learning or config.is_adaption_prompt or kind in ("XLORA", "POLY", "SHADOW"):
            self._refuse(f"what {kind} learns is no change to the weights.")
        for key in "alora_invocation_tokens", "layer_replication", "arrow_config":
            if getattr(config, key, None):
                known_as = " (aLoRA)" if key.startswith("alora") else ""
                self._refuse(f"with {key}{known_as}, it is another architecture.")
        if UNREPEATABLE.fullmatch(start := str(getattr(config, "init_lora_weights", ""))):
            raise UserError(
                f"{self.name} was trained on a base that init_lora_weights={start} had changed, and that "
                "cannot be repeated. Save it with peft's path_initial_model_for_weight_conversion, or set "
                f"init_lora_weights to true in its {CONFIG} and give the changed model as its base."
            )
        self.folder = location.fetch()
        self._is_verified = False
        self._moves: dict[str, str] = {}
        """Where the base holds its parts, if the adapter was trained on a wrapper's language model."""

    def config_when_merged(self, base: ModelSpec) -> Any:
        """Return the merged model's config, which may have another vocabulary, biases and its own head. The
        merge is rehearsed on the meta device, to refuse here whatever needs no weights."""
        if are_unwrapped(base.structure, (key.removeprefix(PREFIX) for key in self.tensors)):
            self._follow_into(base)
        config, model = copy.deepcopy(base.config), base.skeleton()
        text = config.get_text_config()
        text.vocab_size += self._vocabulary(base) - base.vocabulary
        biased = [key.replace(".lora_B.", ".") for key in self.tensors if key.endswith(".lora_B.bias")]
        gaining = [key for key in biased if key.removeprefix(PREFIX) not in base.structure.shapes]
        for flag, part in BIAS_FLAGS.items():
            if hasattr(text, flag) and any(part in key for key in gaining):
                setattr(text, flag, True)
        settings = copy.deepcopy(self.config)
        if hasattr(settings, "init_lora_weights"):
            settings.init_lora_weights = True  # PiSSA and its like would look at the weights
        # A guess, which stands only for a method that cannot be rehearsed.
        is_tied = not any(f".{name}." in key for key in self.tensors for name in base.structure.embeddings)
        with self._merging(rehearsal=True):
            wrapped = self._load(model, base, ModelSpec(base.name, config, base.trust_remote_code), settings)
            embeddings = map(model.get_submodule, base.structure.embeddings)
            matrices = {frozenset(id(x) for x in one.parameters() if x.ndim > 1) for one in embeddings}
            is_tied = len(matrices) == 1
            wrapped.merge_and_unload()
        return config if is_tied else untied(config)

    def merge(self, weights: Weights, base: ModelSpec, result: ModelSpec, dtype: torch.dtype) -> Any:
        """Return the float model of the `result`, from the `weights` of its `base`."""
        model = replace(weights, spec=base).assemble(dtype, writable=True)
        with self._merging():
            wrapped = self._load(model, base, result, copy.deepcopy(self.config))
            expected = None if self._is_verified else _logits(model, result)
            _untie(model)  # or what is merged into the head would reach the embedding too
            state = wrapped.merge_and_unload().state_dict()
        for name in base.structure.embeddings:
            if state[f"{name}.weight"][base.vocabulary :].isnan().any():
                self._refuse_new_rows(name)
        if added := sorted(state.keys() - result.structure.shapes.keys()):
            self._refuse(f"the model has no place for {first_few(added)}.")
        merged = Weights(result, None, weights.generation_config, state.__getitem__).assemble(dtype)
        if expected is not None:
            # The median, because a rounding may send a token to another expert.
            errors = (_logits(merged, result) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
            if not errors.median() <= max(1e-3, 32 * torch.finfo(dtype).eps):  # as NaN is not
                self._refuse("the merged model does not give the logits of peft's own.")
            self._is_verified = True
        return merged

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        for path in (self.folder / name for name in FORMS.values()):
            if path.is_file():
                return read_tensors(path)
        raise UserError(f"{self.name} has no {' or '.join(FORMS.values())}. Save or download it again.")

    def _follow_into(self, wrapper: ModelSpec) -> None:
        paths = self._moves = wrapper_paths(wrapper.structure)
        prefixed = {PREFIX + own: PREFIX + path for own, path in paths.items()}
        self.tensors = {wrapped_name(prefixed, key): x for key, x in self.tensors.items()}
        with self._merging():
            retarget(self.config, wrapper.structure)

    def _embeddings(self, base: ModelSpec) -> dict[str, Tensor]:
        """Return the embedding and the head, as far as the adapter holds them whole."""
        forms = "", "base_layer.", "token_adapter.base_layer."
        keys = {f"{PREFIX}{name}.{form}weight": name for name in base.structure.embeddings for form in forms}
        return {name: self.tensors[key] for key, name in keys.items() if key in self.tensors}

    def _vocabulary(self, base: ModelSpec) -> int:
        """Return the vocabulary size of the model that the adapter was trained on."""
        config, held, names = self.config, self._embeddings(base), base.structure.embeddings
        tokens = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", [])
        ends = [1 + max(one) for one in (tokens.values() if isinstance(tokens, dict) else [tokens]) if one]
        size = max(map(len, held.values()), default=max([base.vocabulary, *ends]))
        is_copied = any(matches(name, getattr(config, "modules_to_save", None) or ()) for name in held)
        is_shared = base.structure.ties and (not is_copied or getattr(config, "ensure_weight_tying", False))
        if size > base.vocabulary and not (tokens or is_shared) and (absent := names.keys() - held.keys()):
            self._refuse_new_rows(min(absent))
        return size

    def _make_room(self, model: Any, base: ModelSpec, result: ModelSpec) -> None:
        if result.vocabulary != base.vocabulary:
            model.resize_token_embeddings(result.vocabulary, mean_resizing=False)
            for name in base.structure.embeddings:  # so that a row shows if the adapter does not set it
                model.get_submodule(name).weight[base.vocabulary :] = torch.nan
        if len(embeddings := list(self._embeddings(base).values())) == 2 and not torch.equal(*embeddings):
            _untie(model)
        for key in result.structure.shapes.keys() - base.structure.shapes.keys():
            layer = model.get_submodule(key.removesuffix(".bias"))
            layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)), False)

    def _load(self, model: Any, base: ModelSpec, result: ModelSpec, config: Any) -> PeftModel:
        """Wrap `model` in place, as `PeftModel.from_pretrained` does, and account for every tensor."""
        self._make_room(model, base, result)
        wrapped = PeftModel(model, config)
        for name, layer in model.named_modules():
            is_wrapper = isinstance(layer, BaseTunerLayer) and not isinstance(layer, ParamWrapper)
            if is_wrapper and has_own_code(own := layer.get_base_layer()):
                self._refuse(f"{name} is a {type(own).__name__}, which is more than a linear layer.")
        renames = getattr(model, "_checkpoint_conversion_mapping", {})
        moves = {f"^{re.escape(own)}": path for own, path in self._moves.items()}
        options = {"torch_device": "cpu", "key_mapping": moves or renames, "strict_adapter_check": "ignore"}
        try:
            found = wrapped.load_adapter(str(self.folder), "default", **options)
        except KeyError as error:  # peft's way to tell that a saved module is absent
            self._refuse_keys([], [error.args[0]], base)
        # peft reports no bias as missing, and saves some embeddings twice.
        biases = get_peft_model_state_dict(wrapped, save_embedding_layers=False).keys() - self.tensors.keys()
        stored = [key for key in biases if key.endswith(".bias") and _plain(key) in base.structure.shapes]
        missing = [*found.missing_keys, *(() if renames else stored)]
        left = [key for key in found.unexpected_keys if not self._is_spare(key, found.unexpected_keys)]
        if left or missing:
            self._refuse_keys(left, missing, base)
        return wrapped

    def _is_spare(self, key: str, unused: list[str]) -> bool:
        """Return whether a tensor is a second copy of an embedding, or MonteCLoRA's training noise."""
        if ".lora_monteclora_sampler." in key:
            return True
        ours = self.tensors.get(key)
        if ours is None or not re.search(r"\.(modules_to_save|token_adapter)\.", key):
            return False
        return any(x.equal(ours) for one, x in self.tensors.items() if one not in unused)

    @contextmanager
    def _merging(self, rehearsal: bool = False) -> Iterator[None]:
        try:
            with torch.no_grad(), torch.random.fork_rng([]), quiet(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except UserError:
            raise
        except Exception as error:  # each of peft's methods has its own
            if is_machine_failure(error):
                raise
            # A few methods cannot start without values. They are checked once the weights are read.
            if not (rehearsal and re.search(r"\b(register_)?meta\b", str(error))):
                self._refuse(" ".join(line.strip() for line in str(error).splitlines()[:2]) or repr(error))

    def _refuse(self, cause: str) -> NoReturn:
        raise UserError(
            f"The adapter {self.name} cannot be merged: {cause}\n"
            "hwqat needs an adapter that was made for this model, and that changes only its weights."
        )

    def _refuse_new_rows(self, embedding: str) -> NoReturn:
        raise UserError(
            f"The adapter {self.name} adds tokens, but lacks their rows of {embedding}. "
            "Save it again with save_embedding_layers=True."
        )

    def _refuse_keys(self, left: list[str], missing: list[str], base: ModelSpec) -> NoReturn:
        def some(keys: list[str]) -> str:
            return first_few(sorted(map(_plain, keys)))

        faults = [f"{len(left)} of its tensors have no place in the model ({some(left)})"] if left else []
        faults += [f"it lacks {len(missing)} of its tensors ({some(missing)})"] if missing else []
        raise UserError(
            f"The adapter {self.name} does not fit {base.name}: {', and '.join(faults)}.\n"
            "Give the model that it was trained on, or an adapter that was saved whole."
        )


def _plain(key: str) -> str:
    return re.sub(r"\.(default|base_layer)\b", "", key.removeprefix(PREFIX))


def _untie(model: nn.Module) -> None:
    seen = set()
    for module in model.modules():
        if (weight := module._parameters.get("weight")) is not None:
            if id(weight) in seen:
                module.weight = nn.Parameter(weight.clone(), False)
            seen.add(id(weight))


@torch.no_grad()
def _logits(model: Any, spec: ModelSpec) -> Tensor:
    """Return (tokens, vocabulary) logits, for tokens from all over the vocabulary."""
    ids = torch.linspace(0, spec.vocabulary - 1, PROBE_TOKENS).long().unsqueeze(0)
    logits: Tensor = model(input_ids=ids, use_cache=False).logits[0]
    return logits.float()
