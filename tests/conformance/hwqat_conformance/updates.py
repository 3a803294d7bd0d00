"""Whether a run changed its model as another run did. Losses alone say little of a few small steps."""

from pathlib import Path
from typing import Any

import torch

from hwqat.recipe import find_recipe
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
from hwqat.testing import Assets

MOST_STRAYED = 0.7  # of the update's length. A run that makes no update strays by 1.


def example_of(name: str, assets: Assets) -> dict[str, Any]:
    """A recipe's example, made to ship what it trained. One that only imitates may ship its start."""
    config = dict(find_recipe(name).example(assets))
    return config | {"objective": "labels"} if config.get("objective") == "distill" else config


def assert_same_update(found: Path, expected: Path, still: Path) -> None:
    """Each is a run's folder. `still` is that of the expected run at a rate of zero."""
    ours, theirs, start = map(_weights, (found, expected, still))
    strayed, length = float((ours - theirs).norm()), float((theirs - start).norm())
    assert strayed < MOST_STRAYED * length, (
        f"the weights stray by {strayed:.3g} from an update of {length:.3g}"
    )


def _weights(folder: Path) -> torch.Tensor:
    source = ModelSource(str(folder))
    weights = read_weights(source)
    return torch.cat([weights.floats(key, torch.float32).flatten() for key in source.structure.keys])
