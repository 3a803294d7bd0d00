"""Text from a prompt, streamed as it is written."""

from __future__ import annotations

import time
from typing import Annotated, Any

from pydantic import Field

from hwqat import recipe
from hwqat.recipe import InferenceConfig, Name, Names, Positive, Recipe, Sources, UserError


class GenerateConfig(InferenceConfig):
    prompt: Name = "Explain in two sentences why the sky is blue."
    """The user's message, or for a model with no chat template the text to continue."""
    system: str | None = None
    """A system message."""
    images: Sources = None
    """An image file or a list of them, for an image-text model. `<image>` in the prompt places each."""
    image_options: Names = []
    """Settings for the model's image processor, as in `do_image_splitting=false`."""
    chat: bool = True
    """false continues the prompt as it stands, even if the model has a chat template."""
    max_new_tokens: Positive = 256
    """Stop after so many tokens."""
    temperature: Annotated[float, Field(ge=0)] = 0.0
    """0 is greedy."""
    top_k: Positive | None = None
    """Sample among so many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that have this much probability together."""


class GenerateJob:
    def __init__(self, config: GenerateConfig, run: recipe.RunContext) -> None:
        self.config = config
        self._run = run
        self._source = source = run.open_model(config, config.adapter)
        self._prompt, self._images = _prompt(config, source)
        room = source.context_length - len(self._prompt) if source.context_length else config.max_new_tokens
        if room < 1:
            raise UserError(
                f"The prompt has {len(self._prompt)} tokens; the model's context is {source.context_length}."
            )
        if room < config.max_new_tokens:
            run.log.note(f"The model's context leaves room for {room} new tokens.")
        if not config.temperature and (config.top_k or config.top_p < 1):
            run.log.note("top_k and top_p do nothing at temperature 0, which is greedy.")
        self._most = min(room, config.max_new_tokens)

    def run(self, output: recipe.Output) -> recipe.Results:
        from transformers import TextStreamer

        config, context, tokenizer = self.config, self._run.context, self._source.tokenizer
        model = self._run.load_model(self._source)
        write = recipe.TextGenerator(model)
        self._run.log.decide("decoder", "the backend's" if write.is_native else "the model's own code")
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        context.backend.seed(config.seed)
        context.backend.reset_peak_memory()
        started = time.perf_counter()
        sampling = config.temperature, config.top_k, config.top_p
        written = write.answer(self._prompt, self._most, streamer, *sampling, self._images)
        seconds = time.perf_counter() - started
        speed = recipe.Speed(
            tokens=len(written),
            seconds=seconds,
            tokens_per_second=len(written) / seconds,
            bytes_per_second=write.bytes_per_token * len(written) / seconds,
            peak_memory_bytes=context.backend.memory_stats().peak_allocated,
        )
        text = tokenizer.decode(written, skip_special_tokens=True)
        return recipe.Results(
            text=text, samples=[recipe.Continuation(prompt=config.prompt, after=text)], speed=speed
        )


def _prompt(config: GenerateConfig, source: recipe.ModelSource) -> tuple[list[int], dict[str, Any]]:
    """Return the prompt's tokens, and what the model takes for its images."""
    tokenizer, images = source.tokenizer, [config.images] if isinstance(config.images, str) else config.images
    if not (config.chat and tokenizer.chat_template):
        if config.system is not None or images:
            key = "images" if images else "system"
            raise UserError(f"{key} needs a chat, but chat=false or the model has no chat template.")
        return recipe.TextGenerator.text_prompt(tokenizer, config.prompt), {}
    turns = {"system": config.system, "user": config.prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    if images:
        return recipe.TextGenerator.image_prompt(source, messages, images, config.image_options)
    return recipe.TextGenerator.chat_prompt(tokenizer, messages), {}


RECIPE = Recipe(
    summary="Answer a prompt, with a float or quantized model or an adapter.",
    config=GenerateConfig,
    prepare=GenerateJob,
    example=lambda assets: {
        "model": assets.quantized,
        "dtype": "fp32",
        "prompt": "the cat",
        "max_new_tokens": 4,
    },
    makes_model=False,
)
