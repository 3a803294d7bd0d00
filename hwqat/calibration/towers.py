"""Running a model's towers once for each batch, on which calibration starts the model many times."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hwqat.calibration.copies import float_copy, moved
from hwqat.layers.replacing import standing_in
from hwqat.models.prediction import LanguageModel


class TowerOutputs:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        modules = {name: model.module.get_submodule(name) for name in model.structure.towers}
        self._towers = {
            name: one for name, one in modules.items() if type(one).forward is not nn.Module.forward
        }
        self._outputs: dict[int, list[Any]] = {}

    def record(self, batches: Sequence[Mapping[str, Tensor]], start: Callable[[Any], object]) -> None:
        """Keep the towers' outputs for `batches`, which must outlive this. `start` runs the model on one."""
        context, stored = self._model.context, self._model.module.get_input_embeddings().weight
        copy_of = cache(lambda name: float_copy(self._towers[name], context))

        def run(name: str, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            args, kwargs = moved((args, kwargs), context.device)
            with context.autocast():
                output = moved(copy_of(name)(*args, **kwargs), stored.device, stored.dtype)
            outputs.append(tree_map_only(Tensor, lambda x: context.memory.spill(x.clone()), output))
            return output

        for inputs in batches if self._towers else ():
            outputs: list[Any] = []
            with standing_in(
                self._model.module, {name: partial(run, name, outputs) for name in self._towers}
            ):
                start(inputs)
            self._outputs |= {id(inputs): outputs} if outputs else {}

    def stand_ins(self, inputs: Mapping[str, Tensor]) -> dict[str, Callable[..., Any]]:
        """Return functions that give the towers' recorded outputs, for one pass over that batch."""
        if id(inputs) not in self._outputs:
            return {}
        outputs: Iterator[Any] = iter(self._outputs[id(inputs)])
        return dict.fromkeys(
            self._towers, lambda *_, **__: tree_map_only(Tensor, Tensor.clone, next(outputs))
        )
