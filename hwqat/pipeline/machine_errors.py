"""Failures of the machine, and what the user is told of each."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hwqat.errors import RunError, UserError

FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def explaining(full_disk: Callable[[BaseException], str], way_on: Callable[[], str]) -> Iterator[None]:
    """Turn a full disk, exhausted memory or a lost rank into a `RunError` that says what to do."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        # Allocators, safetensors and gloo give these no types of their own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if getattr(error, "errno", None) in FULL_DISK or re.search(
            "No space left|quota exceeded|File too large", cause
        ):
            raise RunError(full_disk(error)) from error
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", cause, re.I):
            raise RunError(
                f"The device ran out of memory: {cause}\nLower train.batch_size and raise train.grad_accum "
                "alike, set train.activation_checkpointing=true, or use more devices. --dry-run estimates "
                f"the memory needed. {way_on()}".strip()
            ) from error
        if re.search("gloo.*(Connection (closed|reset)|Broken pipe|Timed out)", cause):
            raise RunError(f"Another rank died, or cannot be reached: {cause}\n{way_on()}".strip()) from error
        raise
