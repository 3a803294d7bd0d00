"""Failures of the machine, and what the user is told of each."""

import errno
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hwqat.errors import RunError, UserError, is_full_disk, is_out_of_memory

BAD_PATH = errno.ENAMETOOLONG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ELOOP


@contextmanager
def explaining(
    place: object = None, savers: str = "", resume_hint: Callable[[], str] = str
) -> Iterator[None]:
    """Turn a full disk, exhausted memory, a lost rank or a path that cannot be used into a message.

    `place` is where the work writes, `savers` how it could take less memory, and `resume_hint` says what is
    left of it.
    """
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        # A reader may have blamed its input for what was the machine's fault.
        origin = error.__cause__ if isinstance(error, UserError) else error
        if origin is None:
            raise
        cause = str(origin).strip().partition("\n")[0] or type(origin).__name__
        if is_full_disk(origin):
            places = " or ".join(str(one) for one in (place, tempfile.gettempdir()) if one)
            message = f"The disk is full: {cause}\nFree some space for {places}."
        elif is_out_of_memory(origin):
            message = f"The machine ran out of memory: {cause}\n{savers}"
        elif origin is not error:
            raise
        elif re.search("gloo.*(Connection (closed|reset)|Broken pipe|Timed out)", cause):  # it has no type
            message = f"Another rank died, or cannot be reached: {cause}\n"
        elif isinstance(error, OSError) and error.errno in BAD_PATH and error.filename:
            raise UserError(f"Cannot use {error.filename}: {error.strerror}.") from error
        elif re.match("Symlink loop|Could not determine home", cause):  # pathlib's are plain RuntimeErrors
            raise UserError(f"A path cannot be used: {cause}") from error
        else:
            raise
        raise RunError(re.sub("\n ", "\n", f"{message} {resume_hint()}").strip()) from error
