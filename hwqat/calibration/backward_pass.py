"""One batch's way forward through a model and back, a block at a time, which gives its sensitivity."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from hwqat.calibration.attention_heads import head_grams, head_sizes
from hwqat.calibration.block_sequence import BlockSequence, Call, Inputs
from hwqat.calibration.fisher import fisher_draw, sample_vocabulary
from hwqat.calibration.sensitivity import Sensitivity, add_to, append_to
from hwqat.errors import UserError
from hwqat.kernels.device import HOST
from hwqat.layers.dense import rows
from hwqat.layers.replacing import standing_in
from hwqat.models.prediction import LogitTransform, Prediction


class BatchPass:
    """Adds a batch's sums to `found`. The caller takes it through the blocks in order, and then in reverse.

    Blocks keep their graphs while the memory plan has room. The others keep their input, and run twice.
    """

    def __init__(self, blocks: BlockSequence, inputs: Inputs, found: Sensitivity) -> None:
        self._blocks, self._inputs, self._found = blocks, inputs, found
        self._calls = dict(zip(blocks.names, blocks.calls(inputs), strict=True))
        self._state = self._calls[blocks.names[0]].hidden
        """The hidden state on the way forward, and the gradient there on the way back."""
        self._kept: dict[str, _BlockPass | Tensor] = {}
        self._graph_sizes: dict[int, int] = {}

    def forward(self, name: str, block: nn.Module) -> None:
        context = self._blocks.model.context
        call = self._calls[name].given(self._state, context.device)
        if sum(self._graph_sizes.values()) < context.memory.graph_bytes:
            with _counting_saved(block, self._graph_sizes):
                self._kept[name] = own = _BlockPass(self._blocks, name, block, call)
            self._state = own.output.detach()
            return
        self._kept[name] = self._state
        with context.autocast():
            output = replace(call, hidden=call.hidden.clone()).run(block)  # the block may work in place
        self._state = context.memory.spill(output).to(HOST)

    def through_head(self, weight: Tensor, noise: torch.Generator) -> None:
        """Turn back after the last block. `weight` is the head's, ready to compute with."""
        self._ends = _Ends(self._blocks, self._inputs, self._state)
        self._state = self._ends.from_head(weight, self._found, noise)

    def backward(self, name: str, block: nn.Module) -> None:
        """Go back through a block, and after the first one to the embedding."""
        kept = self._kept.pop(name)
        if isinstance(kept, Tensor):
            call = self._calls[name].given(kept, self._blocks.model.context.device)
            kept = _BlockPass(self._blocks, name, block, call)
        self._state = kept.backward(self._state, self._found)
        if not self._kept:
            self._ends.to_embedding(self._state, self._found)


def _counting_saved(block: nn.Module, sizes: dict[int, int]) -> saved_tensors_hooks:
    """Return a context that notes in `sizes` the bytes that a graph keeps alive, by their address."""
    weights = {x.untyped_storage().data_ptr() for x in block.parameters()}

    def pack(x: Tensor) -> Tensor:
        if (storage := x.untyped_storage()).data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return x.detach()  # x itself may be its node's output, which would make a cycle

    return saved_tensors_hooks(pack, lambda x: x)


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
            add_to(found.experts, key, self._structure.layout(key).to_rows(own).float().square().sum(0))
        for (key, (_, shape)), own in zip(self._layers.items(), grads, strict=True):
            own = rows(torch.zeros(shape) if own is None else own).float()
            if (size := self._head_sizes.get(key.removesuffix(".weight"))) and shape[-1] % size == 0:
                add_to(found.attention_heads, key, head_grams(own, size))
            squares = own.square()
            append_to(found.tokens, key, squares.sum(1))
            add_to(found.outputs, key, squares.sum(0))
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
        exact = Prediction(hidden, weight, bias, transform, context.kernels.matmul)
        rough = replace(exact, matmul=context.matmul)  # in int8, which is enough to pick the sample
        grad = torch.empty_like(hidden)
        image_token = getattr(self._model.module.config, "image_token_id", None)
        in_images = self._ids.flatten().to(context.device) == (-1 if image_token is None else image_token)
        for chunk in exact.chunks():
            words, chances = sample_vocabulary(rough.logits(chunk), noise)
            some = weight.index_select(0, words)
            logits = replace(exact, weight=some, bias=None if bias is None else bias[words]).logits(chunk)
            drawn = fisher_draw(logits - chances.log(), noise).mul_(transform.scale)
            if in_images.any():  # what a model predicts there, it never learnt
                drawn *= ~in_images[chunk, None]
            if transform.cap is not None:
                drawn *= 1 - (logits / transform.cap).square()
            grad[chunk] = context.matmul(drawn.to(context.dtype), some)
            x, squares = hidden[chunk].float(), drawn.square_()
            add_to(found.grams, key, (x * squares.sum(1, keepdim=True)).T @ x)
            add_to(
                found.outputs, key, x.new_zeros(len(weight)).index_add_(0, words, x.square().sum(1) @ squares)
            )
            del some, logits, drawn, squares  # before the next chunk's are made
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
        add_to(found.grams, key, g.T @ g)
        by_row = torch.zeros(len(embedding)).index_add_(0, self._ids.flatten().to(HOST), g.square().sum(1))
        add_to(found.outputs, key, by_row)

    def _key(self, embedding: str) -> str:
        return self._model.structure.ties.get(f"{embedding}.weight", f"{embedding}.weight")
