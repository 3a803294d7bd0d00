"""Reading schemes, sizes and runtimes as people write them, and naming the key that a stray value is for.

The table of schemes imports torch, so it is looked at only when a value has to be checked against it.
"""

import re

from hwqat.config.runtime_names import USUAL_NAMES, runtime_named
from hwqat.errors import suggestion

SCHEME_ALIASES = {"8da4w": "w4a8", "4w": "w4a16"}  # torchtune's names
BITS = re.compile(r"(\d*\.?\d+)[ -]?(?:bpw|bits?)|int(\d)", re.IGNORECASE)
SIZE = re.compile(r"(\d*\.?\d+) ?(?:([kmgt]i?)b?|(b))?", re.IGNORECASE)
LEAST_PLAIN_BYTES = 10_000  # a saved config has its sizes in bytes, and a smaller number has lost its unit


def scheme_name(written: object) -> str:
    """Return the scheme's name as the table has it."""
    from hwqat.grids.schemes import GRIDS, MIXES, names_with_bits

    name = str(written).lower()  # llama.cpp writes its types in capitals
    if (name := SCHEME_ALIASES.get(name, name)) in GRIDS | MIXES:
        return name
    if bits := _bits(name):
        alike = ", ".join(names_with_bits(bits))
        hint = (
            f"Those of {bits:g} bits are {alike}." if alike else f"For an average, set quant.bits={bits:g}."
        )
    else:
        hint = _other_key(name) or suggestion(name, GRIDS | MIXES)
    raise ValueError(f"{written} is no scheme. {hint}")


def layer_scheme(entry: str) -> str:
    """Return an entry of `quant.layers` with the scheme's name as the table has it."""
    from hwqat.grids.schemes import MIXES

    pattern, _, written = (part.strip() for part in entry.rpartition("="))
    if not pattern:
        raise ValueError(f"{entry} should be PATTERN=SCHEME, as in down_proj=w8a16")
    if (name := scheme_name(written)) in MIXES:
        raise ValueError(f"{name} is a mix for a whole model. A layer takes one type, such as {MIXES[name]}")
    return f"{pattern}={name}"


def target_name(written: object) -> str:
    """Return the value of `target` for any of a runtime's usual names."""
    name = str(written).lower()
    if runtime := runtime_named(name):
        return runtime
    if name in ("torchao", "float"):
        raise ValueError(f"is no runtime. After the run, use hwqat export --format {name}")
    raise ValueError(f"is no runtime. {_other_key(name) or suggestion(name, USUAL_NAMES)}")


def byte_size(written: object) -> str:
    """Return a size as pydantic reads it. That would take just the start of 1,500MB, and 4bit for 0 bytes."""
    if not (found := SIZE.fullmatch(str(written).strip())):
        raise ValueError("should be one number and a unit, as in 1500MB or 1.5GB")
    number, prefix, plain = found.groups()
    if not (prefix or plain) and float(number) < LEAST_PLAIN_BYTES:
        raise ValueError(f"needs a unit, as in {number}MB or {number}GB")
    return f"{number}{prefix or ''}B"


def file_size(written: object) -> str:
    """Return `quant.size` as pydantic reads it."""
    if not SIZE.fullmatch(text := str(written).strip()) and (hint := _other_key(text)):
        raise ValueError(f"is no file size, such as 90MB. {hint}")
    if re.search(r"[a-z] *,", text, re.IGNORECASE):
        raise ValueError(f"has several sizes, which go in brackets: [{text}]")
    if re.fullmatch(r"[1-8](\.\d+)?", text):
        raise ValueError(f"needs a unit, as in {text}GB. For bits per parameter, set quant.bits={text}")
    return byte_size(text)


def bits_per_parameter(written: object) -> object:
    """Return `quant.bits` without any unit."""
    if isinstance(written, bool):
        raise ValueError("should be a number")
    if isinstance(written, str) and not _bits(written) and (hint := _other_key(written)):
        raise ValueError(f"should be a number. {hint}")
    return _bits(str(written)) or written


def _bits(text: str) -> float | None:
    return float(found[1] or found[2]) if (found := BITS.fullmatch(text.strip())) else None


def _other_key(text: str) -> str | None:
    """Return a sentence that names the key which takes such a value, if there is one."""
    from hwqat.grids.schemes import GRIDS, MIXES

    if bits := _bits(text):
        return f"For bits per parameter, set quant.bits={bits:g}."
    if (size := SIZE.fullmatch(text)) and size[2]:
        return f"For a file size, set quant.size={text}."
    if text.lower() in {*GRIDS, *MIXES, *SCHEME_ALIASES}:
        return f"For that scheme, set quant.scheme={text.lower()}."
    return f"For that runtime, set target={runtime}." if (runtime := runtime_named(text)) else None
