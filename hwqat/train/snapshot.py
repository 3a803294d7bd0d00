"""A trainer's tensors in torch.distributed.checkpoint's files, and back on any number of ranks.

`model/NAME`                          a parameter or buffer, which DCP itself shards anew on loading
`optimizer/NAME/step`
`optimizer/NAME/KEY/FIRST-END/PART`   the state of some rows, as it is in memory: `values`, or `codes`
                                      and `scale`, whose blocks belong to that one cut of the rows
`random/RANK/host`, `.../device`      the generators
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from hwqat.backend.facade import Backend
from hwqat.distributed import collectives, world
from hwqat.distributed.dtensors import local_rows
from hwqat.errors import UserError, first_few
from hwqat.train.optimizer import Updater
from hwqat.train.torchao_optimizers import blank_state, state_parts, state_values


def write_snapshot(folder: Path, model: Any, updater: Updater, backend: Backend, frozen_too: bool) -> None:
    """Write the trainer's tensors. Without `frozen_too` it leaves out what the input model still has."""
    tensors = {
        f"model/{name}": tensor
        for name, tensor in _model_tensors(model).items()
        if frozen_too or tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)
    }
    for name, parameter, stepped in _trained(model, updater):
        rows = local_rows(parameter)
        for key, state in updater.optimizer.state.get(stepped, {}).items():
            if key == "step":
                tensors[f"optimizer/{name}/step"] = state
            elif rows:
                piece = f"optimizer/{name}/{key}/{rows.start}-{rows.stop}"
                tensors |= {f"{piece}/{part}": tensor for part, tensor in state_parts(state).items()}
    tensors[f"random/{world.rank()}/host"] = torch.get_rng_state()
    tensors[f"random/{world.rank()}/device"] = backend.rng_state()
    with _calling_dcp():
        # Without copying ahead, the writer needs nothing of a device but `cpu()`.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        state, group = {key: tensor.detach() for key, tensor in tensors.items()}, collectives.host_group()
        dcp.save(state, storage_writer=writer, process_group=group, no_dist=world.size() == 1)


class Snapshot(dcp.FileSystemReader):
    """A checkpoint's tensors, of which each rank reads by itself what it needs."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._metadata = super().read_metadata()
        self._stored: dict[str, Any] = self._metadata.state_dict_metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def restore_model(self, model: Any) -> None:
        tensors = {f"model/{self._name(name)}": tensor for name, tensor in _model_tensors(model).items()}
        if missing := [key for key, t in tensors.items() if t.requires_grad and key not in self._stored]:
            raise UserError(f"The checkpoint {self.path} lacks {first_few(missing)}.")
        self._fill({key: tensor.detach() for key, tensor in tensors.items() if key in self._stored})

    def restore_optimizer(self, model: Any, updater: Updater) -> None:
        """Fill the optimizer's state, which `load_state_dict` would cast to the parameters' dtype."""
        optimizer = updater.optimizer
        pieces: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
        for stored in self._stored:
            if stored.startswith("optimizer/") and not stored.endswith("/step"):
                _, name, key, span, part = stored.split("/")
                pieces[name][key][range(*map(int, span.split("-")))][part] = stored
        for own, parameter, stepped in _trained(model, updater):
            name = self._name(own)
            if (counter := f"optimizer/{name}/step") in self._stored:
                step = self._read({"step": counter})["step"]
                optimizer.state[stepped]["step"] = step.to(stepped.device) if updater.how.fused else step
            for key, spans in pieces[name].items():
                state = optimizer.state[stepped][key] = blank_state(optimizer, stepped.detach(), key)
                rows, parts = local_rows(parameter), state_parts(state)
                if rows in spans and spans[rows].keys() == parts.keys():
                    self._fill({spans[rows][part]: tensor for part, tensor in parts.items()})
                elif rows:
                    state.copy_(self._recut(optimizer, key, spans, rows, stepped).to(stepped.device))

    def restore_random(self, backend: Backend) -> None:
        states = self._read({kind: f"random/{world.rank()}/{kind}" for kind in ("host", "device")})
        torch.set_rng_state(states["host"])
        backend.set_rng_state(states["device"])

    def _name(self, name: str) -> str:
        """Return the name under which a parameter is stored."""
        return name

    def _recut(
        self, optimizer: Any, key: str, spans: dict[range, dict[str, str]], rows: range, like: Tensor
    ) -> Tensor:
        """Return the state of `rows` as floats, from pieces that were cut for another number of ranks."""
        found = []
        for span in sorted(spans, key=lambda span: span.start):
            if span.start < rows.stop and rows.start < span.stop:
                values = state_values(optimizer, key, self._read(spans[span]), (len(span), *like.shape[1:]))
                found.append(values[max(0, rows.start - span.start) : rows.stop - span.start].float())
        return torch.cat(found)

    def _read(self, keys: dict[str, str]) -> dict[str, Tensor]:
        """Return the stored tensors that `keys` has as its values, on the host."""
        stored = {key: self._stored[key] for key in keys.values()}
        tensors = {key: torch.empty(one.size, dtype=one.properties.dtype) for key, one in stored.items()}
        self._fill(tensors)
        return {name: tensors[key] for name, key in keys.items()}

    def _fill(self, tensors: dict[str, Tensor]) -> None:
        with _calling_dcp():
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
            dcp.load(tensors, storage_reader=self, planner=planner, no_dist=True)


def seed_rank(backend: Backend, seed: int, step: int) -> None:
    """Start the generators, so that no two ranks draw the same dropout."""
    backend.seed(int(np.random.default_rng([seed, step, world.rank()]).integers(2**63)))


@contextmanager
def _calling_dcp() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except dcp.CheckpointException as bundle:  # not an Exception, so nothing else would catch it
            raise next(iter(bundle.failures.values()))[0] from None


def _model_tensors(model: Any) -> dict[str, Tensor]:
    """Return the parameters and the persistent buffers by name, and a tied tensor only once."""
    persistent = model.state_dict().keys()
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in named if name in persistent}


def _trained(model: Any, updater: Updater) -> Iterator[tuple[str, Tensor, Tensor]]:
    return ((name, p, updater.stepped[p]) for name, p in model.named_parameters() if p.requires_grad)
