"""transformers' `generate` over a preallocated cache, and with the backend's decoder where there is one."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from hwqat.backend.hook_results import Decoder, DecoderBlock, DecoderStep, Projection
from hwqat.data.encoding import opened, opening_tokens, repeated_bos
from hwqat.data.image_places import placed
from hwqat.data.images import ImageProcessing, image_file
from hwqat.data.messages import IMAGE, BadRow, Turn
from hwqat.data.samples import Sample
from hwqat.data.templates import render
from hwqat.distributed import world
from hwqat.errors import UserError
from hwqat.inference import token_loop
from hwqat.inference.kv_cache import reserve, takes_cache
from hwqat.kernels.device import INT16
from hwqat.layers.attention import IMPLEMENTATIONS
from hwqat.layers.cache_rounding import cache_roundings
from hwqat.layers.dense import FastLinear
from hwqat.layers.packed import PackedLinear, weight_bytes
from hwqat.models.prediction import LanguageModel
from hwqat.sources.generation_settings import stop_tokens
from hwqat.sources.source import ModelSource

# The families whose blocks are a `DecoderBlock`.
FAMILIES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


class TextGenerator:
    def __init__(self, model: LanguageModel, narrow_cache: bool = False) -> None:
        """Wrap a model, whose weights must stay as they are while this lives.

        `narrow_cache` keeps keys and values in bf16 beside int16 products, where the attention can read that.
        """
        self._model = model.module
        self._context = context = model.context
        is_narrow = narrow_cache and context.dtype_name == INT16 and _attends_by_kernel(model.module)
        self.cache_dtype = torch.bfloat16 if is_narrow else context.dtype

    @cached_property
    def _decoder(self) -> tuple[DecoderStep, Decoder] | None:
        kernel = self._context.model_kernels.decoder
        described = kernel and takes_cache(self._model) and world.size() == 1 and describe(self._model)
        step = kernel(described) if kernel and described else None
        if not (step and described):
            return None
        schemes = {one.kernels.grid.scheme for one in self._model.modules() if isinstance(one, PackedLinear)}
        return (step, described) if all(map(self._context.kernels.decodes, schemes)) else None

    @property
    def is_native(self) -> bool:
        """Whether the backend's decoder takes this model from one token to the next."""
        return self._decoder is not None

    @property
    def bytes_per_token(self) -> int:
        """The bytes that a token reads: every weight, but the backend's decoder may read a narrower head."""
        head = self._decoder[1].head.weight if self._decoder else None
        spared = self._model.lm_head.weight.nbytes - head.nbytes if isinstance(head, Tensor) else 0
        return weight_bytes(self._model) - spared

    def cache_bytes(self, tokens: int) -> int:
        """Return the size of one row's keys and values."""
        config = self._model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
        return int(2 * config.num_hidden_layers * width * tokens * self.cache_dtype.itemsize)

    def __call__(self, prompts: Tensor, max_new_tokens: int, **options: Any) -> Tensor:
        """Return unpadded (rows, length) `prompts` with what the model adds. `options` are `generate`'s."""
        model = self._model
        options |= {"attention_mask": torch.ones_like(prompts), "use_cache": True}
        if takes_cache(model):
            most = prompts.shape[1] + max_new_tokens
            spill = self._context.memory.spill_for(
                self._context.device, len(prompts) * self.cache_bytes(most)
            )
            options["cache"] = reserve(model, most, self.cache_dtype, spill)
            if len(prompts) == 1 and self.cache_dtype == self._context.dtype and self._decoder:
                cache, streamer = options["cache"], options.get("streamer")
                steps = token_loop.NativeSteps(model, self._decoder[0], cache)
                if token_loop.takes(model, options):
                    options["custom_generate"] = token_loop.token_loop(steps, cache, streamer)
                else:
                    model = copy.copy(model)  # which shares the weights
                    model.forward = self._forward(steps, cache)
        with self._context.autocast():
            return cast(Tensor, model.generate(prompts, max_new_tokens=max_new_tokens, **options))

    @staticmethod
    def chat_prompt(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
        """Return the conversation in the model's chat template, up to where its answer starts."""
        first = messages[0]["content"].removeprefix(repeated_bos(tokenizer, messages[0]["content"]))
        with _writing_prompt():
            text = render(tokenizer, [messages[0] | {"content": first}, *messages[1:]], True)
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    @staticmethod
    def text_prompt(tokenizer: Any, text: str) -> list[int]:
        """Return the tokens of a text to continue, with any BOS token once, and no EOS."""
        return opened(opening_tokens(tokenizer), tokenizer(text, add_special_tokens=False)["input_ids"])

    @staticmethod
    def image_prompt(
        source: ModelSource,
        messages: list[dict[str, str]],
        images: Sequence[str],
        options: Sequence[str] = (),
    ) -> tuple[list[int], dict[str, Tensor]]:
        """Return a chat prompt with images at its `<image>` tags or before the user's words, and inputs."""
        tokenizer = source.tokenizer
        if not (hasattr(source.processor, "image_processor") and tokenizer.chat_template):
            lacking = "processor for images and chat template"
            raise UserError(f"{source.name} has no {lacking}, so it takes no image.")
        processing = ImageProcessing.of(source.processor, tokenizer, options)
        with _writing_prompt():
            turns, given = placed([Turn(dict(message)) for message in messages], images)
            turns = [turn.replacing(IMAGE, processing.placeholder) for turn in turns]
            text = render(tokenizer, [turn.message for turn in turns], True, processing.placeholder)
            plain = Sample.of(tokenizer(text, add_special_tokens=False)["input_ids"])
            row = processing.expanded(plain, text, [image_file(one, [Path()]) for one in given])
            return row.table[0].tolist(), processing.inputs([row], len(row))

    def answer(
        self,
        prompt: list[int],
        max_new_tokens: int,
        streamer: Any,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        images: Mapping[str, Tensor] | None = None,
    ) -> list[int]:
        """Return the new tokens up to the turn's end. `streamer` is transformers', and has the tokenizer."""
        if max(prompt, default=0) >= (size := self._model.config.get_text_config().vocab_size):
            raise UserError(f"The prompt has the token {max(prompt)}, past the model's vocabulary of {size}.")
        sampling = {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p}
        stops = stop_tokens(streamer.tokenizer, self._model.generation_config, self._model.config)
        written = self(
            torch.tensor([prompt], device=self._context.device),
            max_new_tokens,
            do_sample=temperature > 0,
            **(sampling if temperature else {}),
            eos_token_id=stops or None,
            pad_token_id=min(stops, default=None),
            streamer=streamer,
            **{"tokenizer": streamer.tokenizer} if self._model.generation_config.stop_strings else {},
            **{key: x.to(self._context.device) for key, x in (images or {}).items()},
        )
        return written[0, len(prompt) :].tolist()

    def _forward(self, steps: token_loop.NativeSteps, cache: Any) -> Any:
        plain = self._model.forward

        @wraps(plain)  # generate reads its signature
        def forward(input_ids: Tensor, **kwargs: Any) -> Any:
            # The model's own pass takes the prompt, and makes room whenever the cache is full.
            if not steps.has_room or input_ids.numel() != 1 or kwargs.get("cache") is not cache:
                return plain(input_ids=input_ids, **kwargs)
            return CausalLMOutputWithPast(logits=steps(input_ids).view(1, 1, -1), cache=cache)

        return forward


@contextmanager
def _writing_prompt() -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"Cannot write the prompt: {error}.") from error


def _is_of_families(model: Any) -> bool:
    return type(model).__name__ in FAMILIES and type(model).__module__.startswith("transformers.models.")


def _attends_by_kernel(model: Any) -> bool:
    """Return whether the cache's keys and values go straight to the backend's attention."""
    if not (_is_of_families(model) and model.config._attn_implementation == "sdpa"):
        return False
    return all(IMPLEMENTATIONS in getattr(one.self_attn, "kernel_names", ()) for one in model.model.layers)


def describe(model: Any) -> Decoder | None:
    """Describe a model for a backend's decoder, if it is of the `FAMILIES` with float or packed layers."""
    if not _is_of_families(model):
        return None
    config = model.config
    layers = [module for name, module in model.named_modules() if name.endswith(("_proj", "lm_head"))]
    is_plain = all(isinstance(one, PackedLinear) or type(one) in (nn.Linear, FastLinear) for one in layers)
    if config.hidden_act != "silu" or not is_plain:
        return None
    grids = (one.kernels.grid for one in layers if isinstance(one, PackedLinear))
    if cache_roundings(model) or any(grid.rounds_input_groups for grid in grids):
        return None  # a decoder knows of neither rounding
    norm = model.model.norm.weight
    if any(x.device != norm.device or x.dtype == torch.float16 for x in model.model.layers.parameters()):
        return None  # its blocks are moved or widened only as they run
    blocks = tuple(map(_block, model.model.layers))
    size, head = model.model.layers[0].self_attn.head_dim, _projection(model.lm_head, narrow=True)
    return Decoder(blocks=blocks, norm=norm, head=head, head_size=size, eps=config.rms_norm_eps)


def _block(block: Any) -> DecoderBlock:
    attention, mlp = block.self_attn, block.mlp
    has_norms = hasattr(attention, "q_norm")
    return DecoderBlock(
        query=_projection(attention.q_proj),
        key=_projection(attention.k_proj),
        value=_projection(attention.v_proj),
        output=_projection(attention.o_proj),
        gate=_projection(mlp.gate_proj),
        up=_projection(mlp.up_proj),
        down=_projection(mlp.down_proj),
        attention_norm=block.input_layernorm.weight,
        mlp_norm=block.post_attention_layernorm.weight,
        query_norm=attention.q_norm.weight if has_norms else None,
        key_norm=attention.k_norm.weight if has_norms else None,
    )


def _projection(layer: Any, narrow: bool = False) -> Projection:
    """Describe a layer. `narrow` takes a lossless bf16 copy, as a head can be most of what a token reads."""
    if isinstance(layer, PackedLinear):
        return Projection(weight=layer.native or layer.product, bias=layer.bias)
    weight = layer.weight.detach()
    if narrow and weight.dtype == torch.float32 and not weight.view(torch.int16)[:, ::2].any():
        weight = weight.bfloat16()
    return Projection(weight=weight, bias=layer.bias)
