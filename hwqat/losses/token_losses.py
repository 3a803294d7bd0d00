"""Losses over a prediction, with no more than one chunk of logits alive at a time."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from hwqat.kernels import reference
from hwqat.losses.top_k import TopK
from hwqat.models.prediction import Prediction

ROWS_AT_ONCE = 4096  # of the head's gradient. Adding a whole product would make up to two more of its size


class _HeadGradients:
    """Carries the gradient of each chunk's logits back through the head."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        self.hidden = torch.empty_like(prediction.hidden)
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None

    def add(self, chunk: slice, logits: Tensor, grad: Tensor) -> None:
        p = self._prediction
        if p.transform.cap is not None:
            grad *= 1 - (logits / p.transform.cap).square()
        if p.transform.scale != 1:
            grad *= p.transform.scale
        if p.bias is not None and p.bias.requires_grad:
            self.bias = grad.sum(0) if self.bias is None else self.bias.add_(grad.sum(0))
        grad, matmul = grad.to(p.hidden.dtype), p.gradient_matmul or p.matmul
        # Rounding to int8 would drop the many small probabilities, which biases every layer's gradient.
        self.hidden[chunk] = p.matmul(grad, p.weight)
        if not p.weight.requires_grad:
            return
        if self.weight is None:
            self.weight = matmul(grad.T, p.hidden[chunk])
        elif matmul is torch.mm and grad.dtype == torch.float32:
            self.weight.addmm_(grad.T, p.hidden[chunk])
        else:
            self.weight = self.weight.float()
            for sums, part in zip(self.weight.split(ROWS_AT_ONCE), grad.split(ROWS_AT_ONCE, 1), strict=True):
                sums += matmul(part.T, p.hidden[chunk])


def _sums(
    student: Prediction,
    targets: Tensor,
    teacher: Prediction | TopK | None,
    kl_share: float,
    grads: _HeadGradients | None,
    see: Callable[[Tensor, Tensor], object] | None = None,
) -> Tensor:
    """Return the summed label loss and forward KL. The gradient of their mix goes to `grads`, and each chunk
    of the student's and the teacher's logits to `see`."""
    sums, kernel = torch.zeros(2, device=targets.device), student.kernels and student.kernels.token_losses
    for chunk in student.chunks(2 if kernel else 1):  # a kernel needs no second copy of the logits
        logits, taught = student.logits(chunk, widen=isinstance(teacher, TopK)), None
        if isinstance(teacher, TopK):
            taught = teacher.logits_beside(logits, chunk)
        elif teacher:
            taught = teacher.logits(chunk, widen=False)
        if see and taught is not None:
            see(logits, taught)
        given = targets[chunk], taught, kl_share
        if kernel and (taught is None or (taught.shape, taught.dtype) == (logits.shape, logits.dtype)):
            is_needed = grads is not None and student.transform.cap is not None
            losses, grad = kernel(logits.clone() if is_needed else logits, *given)
        else:
            losses, grad = reference.token_losses(logits, *given, gradient=grads is not None)
        sums += losses
        if grads is not None:
            grads.add(chunk, logits, grad)
        del logits, taught, given, grad  # before the next chunk's are made
    return sums


class _MixedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, student: Prediction, *rest: Any
    ) -> tuple[Tensor, Tensor]:
        targets, teacher, kl_share = rest
        ctx.grads = _HeadGradients(student)
        sums = _sums(student, targets, teacher, kl_share, ctx.grads)
        ctx.mark_non_differentiable(sums)
        return torch.lerp(sums[0], sums[1], kl_share), sums

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        parts = grads.hidden, grads.weight, grads.bias
        return *(None if grad is None else grad.mul_(scale) for grad in parts), None, None, None, None


def token_loss(
    student: Prediction, targets: Tensor, teacher: Prediction | TopK | None = None, kl_share: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(1 - kl_share) * label loss + kl_share * KL from teacher` and each part, summed over tokens."""
    if torch.is_grad_enabled():
        inputs = student.hidden, student.weight, student.bias
        loss, sums = _MixedLoss.apply(*inputs, student, targets, teacher, kl_share)
    else:
        sums = _sums(student, targets, teacher, kl_share, None)
        loss = torch.lerp(sums[0], sums[1], kl_share)
    return loss, sums[0], sums[1]


def token_scores(
    student: Prediction, targets: Tensor, teacher: Prediction | None
) -> tuple[float, float, int]:
    """Return the summed label loss and KL, and at how many tokens the two agree on the likeliest."""
    agreeing: list[Tensor] = []

    def see(ours: Tensor, theirs: Tensor) -> None:
        agreeing.append((ours.max(-1).indices == theirs.max(-1).indices).sum())

    loss, kl = _sums(student, targets, teacher, 0.0, None, see).tolist()
    return loss, kl, int(sum(agreeing))


class _LogProbs(torch.autograd.Function):
    """Each token's weight in the loss is known only later, so the backward pass takes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, prediction: Prediction, targets: Tensor
    ) -> Tensor:
        ctx.given = prediction, targets
        log_probs = torch.empty(len(targets), device=targets.device)
        for chunk in prediction.chunks():
            log_probs[chunk] = prediction.logits(chunk).log_softmax(-1).gather(1, targets[chunk, None])[:, 0]
        return log_probs

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (prediction, targets), ctx.given = ctx.given, None
        grads = _HeadGradients(prediction)
        for chunk in prediction.chunks():
            logits, wanted = prediction.logits(chunk), targets[chunk, None]
            grad = logits.softmax(-1)
            grad.scatter_(1, wanted, grad.gather(1, wanted) - 1)
            grads.add(chunk, logits, grad.mul_(-weights[chunk, None]))
        return grads.hidden, grads.weight, grads.bias, None, None


def token_log_probs(prediction: Prediction, targets: Tensor) -> Tensor:
    """Return the log-probability of each target, as (targets,)."""
    inputs = prediction.hidden, prediction.weight, prediction.bias
    return cast(Tensor, _LogProbs.apply(*inputs, prediction, targets))
