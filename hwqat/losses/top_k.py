"""A prediction cut down to its likeliest tokens, with all the others as one."""

from dataclasses import dataclass

import torch
from torch import Tensor

LEAST_LOG_PROB = -1e4  # a teacher may rule tokens out, and 0 * -inf is NaN


@dataclass(frozen=True)
class TopK:
    tokens: Tensor
    """(targets, count)"""
    log_probs: Tensor
    """(targets, count + 1). The last is of all the other tokens together."""

    @classmethod
    def of(cls, logits: Tensor, count: int) -> "TopK":
        log_probs = logits.float().log_softmax(-1)
        top, tokens = log_probs.topk(min(count, logits.shape[1] - 1))
        rest = log_probs.scatter_(1, tokens, -torch.inf).logsumexp(-1, keepdim=True)
        return cls(tokens, torch.cat([top, rest], 1).clamp_(min=LEAST_LOG_PROB))

    def logits_beside(self, student: Tensor, chunk: slice) -> Tensor:
        """Return whole logits, in which the other tokens share their mass as they do in the `student`'s.

        The KL from these, and its gradient, are those over the likeliest tokens and the rest as one.
        """
        tokens, log_probs = self.tokens[chunk], self.log_probs[chunk]
        others = student.scatter(1, tokens, -torch.inf).log_softmax(-1).add_(log_probs[:, -1:])
        return others.scatter_(1, tokens, log_probs[:, :-1])
