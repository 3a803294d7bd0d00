"""A loop for transformers' `generate` that takes one sequence through a backend's decoder.

transformers' own loop keeps books for batches, beams and devices, which for a small model takes a quarter
as long as the token itself. Its logits processors and stopping criteria still apply here.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.hook_results import DecoderStep

# What `generate` may be given. With anything else its own loop runs.
OPTIONS = {
    *("attention_mask", "use_cache", "cache", "streamer", "logits_processor", "stopping_criteria"),
    *("do_sample", "temperature", "top_k", "top_p", "min_new_tokens", "eos_token_id", "pad_token_id"),
}
ANGLES_AHEAD = 64  # positions


class NativeSteps:
    """Takes the tokens after a prompt to their logits, and keeps the model's cache up to date."""

    def __init__(self, model: Any, step: DecoderStep, cache: Any) -> None:
        self._body, self._step, self._layers = model.model, step, cache.layers
        self._rooms: list[Tensor] = []
        self._capacity = 0
        self._angles: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def has_room(self) -> bool:
        """Whether the cache has room for a token. If not, the model's own pass has to make some."""
        return bool(self._layers[0].length < self._layers[0].capacity)

    def __call__(self, token: Tensor) -> Tensor:
        """Return the (vocabulary,) logits after a (1, 1) token."""
        layers = self._layers
        if self._capacity != layers[0].capacity:
            self._rooms = [room[0] for layer in layers for room in layer.room]
            self._capacity = layers[0].capacity
        position, hidden = layers[0].length, self._body.embed_tokens(token).flatten().float()
        logits = self._step(hidden, *self._angles_at(position, hidden), self._rooms, position)
        for layer in layers:
            layer.length += 1
        return logits

    def _angles_at(self, position: int, like: Tensor) -> tuple[Tensor, Tensor]:
        if position not in self._angles:
            rotary = self._body.rotary_emb
            # These kinds choose their frequencies by the last position that they are given.
            ahead = 1 if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope" else ANGLES_AHEAD
            cos, sin = rotary(like, torch.arange(position, position + ahead, device=like.device)[None])
            self._angles = dict(enumerate(zip(cos[0], sin[0], strict=True), position))
        return self._angles[position]


def takes(model: Any, options: Mapping[str, Any]) -> bool:
    return options.keys() <= OPTIONS and not model.generation_config.return_dict_in_generate


def token_loop(steps: NativeSteps, cache: Any, streamer: Any) -> Callable[..., Tensor]:
    """Return a loop for `generate`'s `custom_generate`."""

    def loop(
        model: Any,
        ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **_: Any,
    ) -> Tensor:
        new, is_done = ids, False
        while not is_done:
            if steps.has_room:
                logits = steps(new)[None]
            else:
                logits = model(input_ids=new, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1]
            scores = logits_processor(ids, logits.float())
            if generation_config.do_sample:
                new = torch.multinomial(scores.softmax(-1), 1)
            else:
                new = scores.max(-1, keepdim=True).indices
            ids = torch.cat([ids, new], 1)
            if streamer is not None:
                streamer.put(new[0].cpu())
            is_done = bool(stopping_criteria(ids, None))
        if streamer is not None:
            streamer.end()
        return ids

    return loop
