"""How much an error in each layer's output moves the model's predictions, from one backward pass.

Near the float model, the KL that an error e in a layer's output causes is half the mean of (g . e)^2, where g
is the gradient there of a random function of the logits whose covariance is their Fisher matrix. The pass
keeps only sums of g^2, one for each token and one for each output, and sums of products within each attention
head. So it too can do with one block on the device at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hwqat.calibration.attention_heads import head_grams, head_sizes
from hwqat.calibration.block_sequence import BlockSequence, Call, Inputs
from hwqat.calibration.fisher import fisher_draw, sample_vocabulary
from hwqat.calibration.saved_tensors import saving
from hwqat.distributed import collectives
from hwqat.errors import RunError, UserError
from hwqat.kernels.device import HOST
from hwqat.layers.dense import rows
from hwqat.layers.replacing import standing_in
from hwqat.models.prediction import LanguageModel, LogitTransform, Prediction
from hwqat.terminal import progress

TOKENS_A_ROUND = 4096  # whose inputs to every block wait on the host, or in the spill, for the backward pass
KINDS = "tokens", "outputs", "attention_heads", "grams", "experts"
NOT_FINITE = "Calibration met activations that are not finite. Try dtype=fp32, or quant.init=rtn."


@dataclass(frozen=True)
class Sensitivity:
    """All are on the host. A weight goes by its key, and a tied embedding by its first."""

    count: int
    """Of the tokens."""
    tokens: dict[str, Tensor] = field(default_factory=dict)
    """For a linear layer, |g|^2 at each token, in one tensor: many small ones would pin a CPU's heap."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """For a linear layer or an embedding, the share of the loss that each output's row has."""
    attention_heads: dict[str, Tensor] = field(default_factory=dict)
    """For a linear layer that feeds attention heads, the (heads, size, size) sums of `head_grams`."""
    grams: dict[str, Tensor] = field(default_factory=dict)
    """For an embedding, the (in, in) matrix H for which an error d in every row costs d.T @ H @ d / 2."""
    experts: dict[str, Tensor] = field(default_factory=dict)
    """For a stack of experts, the (in,) diagonal of that."""

    def flat(self) -> dict[str, Tensor]:
        sums = {f"{kind} {key}": x for kind in KINDS for key, x in getattr(self, kind).items()}
        return sums | {"count": torch.tensor(self.count)}

    @classmethod
    def from_flat(cls, flat: Mapping[str, Tensor]) -> "Sensitivity":
        found = cls(int(flat["count"]))
        for kind, _, key in (name.partition(" ") for name in flat if name != "count"):
            getattr(found, kind)[key] = flat[f"{kind} {key}"]
        return found


def measure_sensitivity(blocks: BlockSequence, batches: Sequence[Inputs]) -> Sensitivity:
    """Return the sums of squared gradients over all batches. The ranks share the work."""
    memory = blocks.model.context.memory
    found = Sensitivity(sum(inputs["input_ids"].numel() for inputs in batches))
    rounds = list(_rounds(batches))
    is_held = memory.graph_bytes and blocks.model.context.device != HOST
    held = {name: blocks.float_block(name) for name in blocks.names if is_held}
    leads = rounds[:: collectives.size()]  # only the lead shows its progress
    steps = sum(map(len, leads)) if memory.graph_bytes else 2 * len(leads) * len(blocks.names)
    with progress("Measuring sensitivity", steps) as advance:
        for part in collectives.shared(partial(_measure_round, blocks, batches, held, advance), rounds):
            for key, weights in part.tokens.items():
                found.tokens[key] = torch.cat([found.tokens.get(key, torch.empty(0)), weights])
            for kind in KINDS[1:]:
                for key, sums in getattr(part, kind).items():
                    _add(getattr(found, kind), key, sums)
    if not all(sums.isfinite().all() for sums in found.outputs.values()):
        raise RunError(NOT_FINITE)
    return found


def _measure_round(
    blocks: BlockSequence,
    batches: Sequence[Inputs],
    held: Mapping[str, nn.Module],
    advance: Callable[[str], None],
    numbers: range,
) -> Sensitivity:
    found, noise = Sensitivity(0), torch.Generator().manual_seed(numbers.start)
    own = [batches[number] for number in numbers]
    if not blocks.model.context.memory.graph_bytes:
        blocks.model.context.memory.release(keeps=False)  # the round's states take that room, in the spill
        reached = _block_by_block(blocks, own, found, noise, advance)
    else:
        head = _head_to_compute(blocks.model)
        reached = []
        for inputs in own:
            reached.append(_whole_batch(blocks, inputs, held, head, found, noise))
            advance("")
    for end, grad in reached:
        end.to_embedding(grad, found)
    return found


def _whole_batch(
    blocks: BlockSequence,
    inputs: Inputs,
    held: Mapping[str, nn.Module],
    head: Tensor,
    found: Sensitivity,
    noise: torch.Generator,
) -> tuple["_Ends", Tensor]:
    """Add one batch's sums, and return the gradient at the first block's input.

    Blocks keep their graphs while the memory plan has room for that, and the others run twice. An accelerator
    has every block `held`. The host has the stored weights, and widens them in each pass.
    """
    context, calls, sizes = blocks.model.context, blocks.calls(inputs), dict[int, int]()
    hidden, passes = calls[0].hidden, dict[str, _BlockPass | Call]()

    def block_of(name: str) -> nn.Module:
        return held[name] if held else blocks.float_block(name)

    for name, call in zip(blocks.names, calls, strict=True):
        block, call = block_of(name), call.given(hidden, context.device)
        if sum(sizes.values()) < context.memory.graph_bytes:
            with saving(block, None if held else blocks.blocks[name], sizes):
                passes[name] = own = _BlockPass(blocks, name, block, call)
            hidden = own.output.detach()
        else:
            with context.autocast():
                passes[name], hidden = call, replace(call, hidden=call.hidden.clone()).run(block)
    end = _Ends(blocks, inputs, hidden)
    grad = end.from_head(head, found, noise)
    while passes:
        name, kept = passes.popitem()
        own = _BlockPass(blocks, name, block_of(name), kept) if isinstance(kept, Call) else kept
        grad = own.backward(grad, found)
    return end, grad


def _block_by_block(
    blocks: BlockSequence,
    batches: Sequence[Inputs],
    found: Sensitivity,
    noise: torch.Generator,
    advance: Callable[[str], None],
) -> list[tuple["_Ends", Tensor]]:
    """Do as `_whole_batch` for several batches. Only each block's input is kept, and it runs again."""
    model, device, memory = blocks.model, blocks.model.context.device, blocks.model.context.memory
    calls = [blocks.calls(inputs) for inputs in batches]
    states = [[own[0].hidden] for own in calls]
    for place, name in memory.each(enumerate(blocks.names)):
        block = blocks.float_block(name)
        for own, hidden in zip(calls, states, strict=True):
            with model.context.autocast():
                hidden.append(memory.spill(own[place].given(hidden[-1], device).run(block)).to(HOST))
        del block
        advance("")
    ends = [_Ends(blocks, inputs, own.pop()) for inputs, own in zip(batches, states, strict=True)]
    head = _head_to_compute(model)
    grads = []
    for end in ends:
        memory.release(keeps=False)  # the gaps that logits leave would be this stage's peak
        grads.append(end.from_head(head, found, noise))
    del head
    for place, name in reversed(list(enumerate(blocks.names))):
        block = blocks.float_block(name)
        for index, (own, hidden) in memory.each(enumerate(zip(calls, states, strict=True))):
            call = own[place].given(hidden.pop(), device)
            grads[index] = _BlockPass(blocks, name, block, call).backward(grads[index], found)
        del block
        advance("")
    return list(zip(ends, grads, strict=True))


def _head_to_compute(model: LanguageModel) -> Tensor:
    context = model.context
    weight: Tensor = model.module.get_submodule(model.structure.head).weight.detach()
    if context.device == HOST and weight.dtype != context.dtype:
        return context.memory.spill.copy(weight, context.dtype)
    return weight.to(context.device, context.dtype)


def _rounds(batches: Sequence[Inputs]) -> Iterator[range]:
    start = tokens = 0
    for end, inputs in enumerate(batches, 1):
        tokens += inputs["input_ids"].numel()
        if tokens >= TOKENS_A_ROUND or end == len(batches):
            yield range(start, end)
            start, tokens = end, 0


def _add(sums: dict[str, Tensor], key: str, value: Tensor) -> None:
    sums[key] = sums.get(key, 0) + value.to(HOST)


class _BlockPass:
    """One batch's forward pass through a block, with what its backward pass needs."""

    def __init__(self, blocks: BlockSequence, name: str, block: nn.Module, call: Call) -> None:
        self._structure = structure = blocks.model.structure
        self._stacks = {key: stack for key, stack in block.named_parameters(name) if key in structure.experts}
        self._hidden = call.hidden.detach().requires_grad_()
        self._layers: dict[str, tuple[GradientEdge, torch.Size]] = {}

        def keep(key: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
            if output.requires_grad:
                self._layers[key] = get_gradient_edge(output), output.shape
            return output.clone()  # the block may go on in place

        with ExitStack() as hooks, torch.enable_grad(), blocks.model.context.autocast():
            for inner, module in block.named_modules(prefix=name):
                if inner in structure.linear:
                    hooks.enter_context(module.register_forward_hook(partial(keep, f"{inner}.weight")))
            for stack in self._stacks.values():
                stack.requires_grad_()
            self.output = Call(self._hidden.clone(), call.args, call.kwargs).run(block)
        self._head_sizes = head_sizes(block, name, (key.removesuffix(".weight") for key in self._layers))

    def backward(self, grad: Tensor, found: Sensitivity) -> Tensor:
        """Add the block's sums, given the gradient at its output, and return that at its input."""
        # Each norm multiplies the gradient at a state of zeros, such as an untrained token's, by about 1,000.
        sizes = self._hidden.detach().norm(dim=-1, keepdim=True)
        counts, edges = sizes > 1e-6 * sizes.mean(), [edge for edge, _ in self._layers.values()]
        wanted: list[Any] = [self._hidden, *self._stacks.values(), *edges]
        grads = iter(
            torch.autograd.grad(self.output, wanted, grad.to(self.output) * counts, allow_unused=True)
        )
        first = next(grads)
        for (key, stack), own in zip(self._stacks.items(), grads, strict=False):
            # The tokens' gradients are independent, so their sum's square has the same mean.
            own = torch.zeros_like(stack) if own is None else own
            _add(found.experts, key, self._structure.layout(key).to_rows(own).float().square().sum(0))
        for (key, (_, shape)), own in zip(self._layers.items(), grads, strict=True):
            own = rows(torch.zeros(shape) if own is None else own).float()
            if (size := self._head_sizes.get(key.removesuffix(".weight"))) and shape[-1] % size == 0:
                _add(found.attention_heads, key, head_grams(own, size))
            squares = own.square()
            found.tokens[key] = torch.cat([found.tokens.get(key, torch.empty(0)), squares.sum(1).to(HOST)])
            _add(found.outputs, key, squares.sum(0))
        entering: Tensor = first * counts
        return entering


class _Ends:
    """What the model does with one batch before its first block and after its last."""

    def __init__(self, blocks: BlockSequence, inputs: Inputs, last: Tensor) -> None:
        self._model, structure = blocks.model, blocks.model.structure
        self._embedding, self._head = map(
            blocks.model.module.get_submodule, (structure.embedding, structure.head)
        )
        self._ids, self._last = inputs["input_ids"], last.to(self._head.weight).requires_grad_()
        self._looked_up: list[Tensor] = []

        def note_rows(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            self._looked_up.append(output.detach().requires_grad_())
            return self._looked_up[-1].clone()

        def block(name: str, hidden: Tensor, *_: Any, **__: Any) -> Any:
            if name == blocks.names[0]:
                self._entering = hidden
            return blocks.as_returned(name, self._last.clone())

        def head(hidden: Tensor) -> Tensor:
            self._final = rows(hidden)
            return LogitTransform.probe(self._head.out_features).to(hidden.device).view(1, 1, -1)

        with (
            torch.enable_grad(),
            self._embedding.register_forward_hook(note_rows),
            standing_in(blocks.model.module, {structure.head: head}),
        ):
            transformed = blocks.run_around(inputs, block).logits
        self._transform = LogitTransform()
        with suppress(UserError):  # the plain logits then stand for them
            self._transform = LogitTransform.fit(transformed.detach().flatten().float().cpu())

    def from_head(self, weight: Tensor, found: Sensitivity, noise: torch.Generator) -> Tensor:
        """Return the gradient at the last block's output. `weight` is the head's, ready to compute with."""
        context, transform, key = self._model.context, self._transform, self._key(self._model.structure.head)
        hidden = self._final.detach().to(context.device, context.dtype)
        bias = None if self._head.bias is None else self._head.bias.to(context.device)
        prediction = Prediction(hidden, weight, bias, transform, context.kernels.matmul)  # never in int8
        grad = torch.empty_like(hidden)
        image_token = getattr(self._model.module.config, "image_token_id", None)
        in_images = self._ids.flatten().to(context.device) == (-1 if image_token is None else image_token)
        for chunk in prediction.chunks():
            logits = prediction.logits(chunk)
            words, chances = sample_vocabulary(logits, noise)
            logits = logits.index_select(1, words)
            drawn = fisher_draw(logits - chances.log(), noise).mul_(transform.scale)
            if in_images.any():  # what a model predicts there, it never learnt
                drawn *= ~in_images[chunk, None]
            if transform.cap is not None:
                drawn *= 1 - (logits / transform.cap).square()
            grad[chunk] = context.matmul(drawn.to(context.dtype), weight.index_select(0, words))
            x, squares = hidden[chunk].float(), drawn.square_()
            _add(found.grams, key, (x * squares.sum(1, keepdim=True)).T @ x)
            _add(
                found.outputs, key, x.new_zeros(len(weight)).index_add_(0, words, x.square().sum(1) @ squares)
            )
            del logits, drawn, squares  # before the next chunk's are made
        return torch.autograd.grad(self._final, self._last, grad.to(self._final))[0]

    def to_embedding(self, grad: Tensor, found: Sensitivity) -> None:
        """Add the embedding's sums, given the gradient at the first block's input."""
        entering, embedding = self._entering, self._embedding.weight
        if len(self._looked_up) != 1 or self._looked_up[0].shape[:-1] != self._ids.shape:
            return
        (at_rows,) = torch.autograd.grad(entering, self._looked_up, grad.to(entering), materialize_grads=True)
        # Some embeddings multiply their rows by a constant.
        factor = self._looked_up[0].float().norm() / embedding[self._ids].float().norm().clamp(min=1e-30)
        g, key = rows(at_rows).float().mul(factor).to(HOST), self._key(self._model.structure.embedding)
        _add(found.grams, key, g.T @ g)
        by_row = torch.zeros(len(embedding)).index_add_(0, self._ids.flatten().to(HOST), g.square().sum(1))
        _add(found.outputs, key, by_row)

    def _key(self, embedding: str) -> str:
        return self._model.structure.ties.get(f"{embedding}.weight", f"{embedding}.weight")
