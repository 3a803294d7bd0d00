"""Each quantized weight's scheme, as a value that is settled once and saved with the model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch

from hwqat.errors import UserError
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import ASYMMETRIC, GRIDS, grid_of, make_scheme
from hwqat.kernels.activation_quantizers import SAVED, ActivationQuantizer
from hwqat.models.structure import ModelStructure, Role

FORMAT_VERSION = 1
WITH_CACHE_VERSION = 2  # of a model whose cache is rounded, which a release that reads only 1 must refuse
DEFAULT_TARGET = "transformers"


@dataclass(frozen=True)
class Fp8Cache:
    """The attention modules whose keys and values are rounded, with the number and size of their heads."""

    layers: tuple[str, ...]
    heads: int
    head_size: int


@dataclass(frozen=True)
class Assignment:
    structure: ModelStructure
    main: Scheme
    schemes: Mapping[str, Scheme]
    """Each scheme by its weight's key, in the model's order. A tied weight has both of its keys."""
    target: str
    """The target in whose form a folder holds these weights."""
    asked: str | None = None
    """The `quant.scheme` from which the target chose each layer's, if it did choose."""
    activations: Mapping[Scheme, ActivationQuantizer] = field(default_factory=dict)
    """How the runtime rounds the inputs of linear layers and the head, beyond what their scheme says."""
    kv_cache: Fp8Cache | None = None

    @classmethod
    def of(cls, structure: ModelStructure, main: Scheme, schemes: Mapping[str, Scheme], target: str) -> Self:
        return cls(structure, main, {key: schemes[key] for key in structure.shapes if key in schemes}, target)

    def __str__(self) -> str:
        others = [one for one in self.of_role("linear").values() if self.asked or one != self.main]
        parts = [self.asked or str(self.main)]
        parts += [f"{count} layer{'s' if count > 1 else ''} {one}" for one, count in Counter(others).items()]
        embeddings = list(dict.fromkeys(self.of_role("embedding").values()))
        names = ("embedding", "head") if embeddings[1:] else ("embedding and head",)
        parts += [f"{name} {scheme}" for name, scheme in zip(names, embeddings, strict=False)]
        parts += [f"experts {scheme}" for scheme in dict.fromkeys(self.of_role("experts").values())]
        parts += ["cache fp8"] if self.kv_cache else []
        structure, routers, own = self.structure, self.structure.routers, self.structure.own_code
        spared = {"routers": routers, "small projections": structure.sensitive}
        for part, layers in (spared | {"towers": tuple(structure.tower_layers)}).items():
            if any(f"{name}.weight" not in self.schemes for name in layers):
                parts.append(f"{part} in float")
        if any(key not in self.schemes for key in structure.experts):
            parts.append("experts in float")
        kinds = sorted({kind.__name__ for name, kind in own.items() if name not in routers})
        return "; ".join(parts + [f"{kind} layers in float, for their own code" for kind in kinds])

    @property
    def is_below_4_bits(self) -> bool:
        """Whether most of the blocks' codes are. There training pays, and answers may fail to end."""
        counts, structure = Counter[bool](), self.structure
        for key, scheme in self.schemes.items():
            counts[grid_of(scheme).is_below_4_bits] += structure.shapes[key].numel() * (
                structure.role(key) != "embedding"
            )
        return counts[True] > counts[False]

    @property
    def with_input_scales(self) -> list[str]:
        """The keys of the weights that store a scale for their inputs."""
        return [key for key, scheme in self.schemes.items() if grid_of(scheme).stores_input_scale]

    def of_role(self, role: Role) -> dict[str, Scheme]:
        """Return the schemes of one role, by the name of the layer, or for experts by the stack's key."""
        found = {key: scheme for key, scheme in self.schemes.items() if self.structure.role(key) == role}
        return {key.removesuffix(".weight"): scheme for key, scheme in found.items()}

    def groups(self) -> list[tuple[Scheme, Role, list[str]]]:
        """Return the layers grouped by scheme and role. The largest group of linear ones is first."""
        names: dict[tuple[Scheme, Role], list[str]] = {}
        for key, scheme in self.schemes.items():
            names.setdefault((scheme, self.structure.role(key)), []).append(key.removesuffix(".weight"))
        order = sorted(names, key=lambda kind: (kind[1] != "linear", -len(names[kind])))
        return [(*kind, names[kind]) for kind in order]

    def record(self) -> dict[str, Any]:
        """Return the `hwqat` entry of `config.json`. A linear layer it does not name has the first scheme."""
        (main, _, _), *others = self.groups()
        used = {
            one
            for key, one in self.schemes.items()
            if self.structure.rounds_input(key.removesuffix(".weight"))
        }
        exceptions = [_scheme_record(scheme) | {"layers": names} for scheme, _, names in others]
        record = {"format_version": FORMAT_VERSION, **_scheme_record(main), "exceptions": exceptions}
        floats = [name for name in self.structure.linear if f"{name}.weight" not in self.schemes]
        record |= {"along_inputs": True} if self.structure.along_inputs else {}
        rounded = {one.name: own.record() for one, own in self.activations.items() if one in used}
        record |= {"activations": rounded} if rounded else {}
        record |= {"asked": self.asked} if self.asked else {}
        if self.kv_cache:
            record |= {"format_version": WITH_CACHE_VERSION, "kv_cache": asdict(self.kv_cache)}
        # The default target lists its float layers in an entry of its own.
        return record if self.target == DEFAULT_TARGET else record | {"target": self.target, "float": floats}

    @classmethod
    def read(cls, name: str, config: Any, structure: ModelStructure) -> Self | None:
        """Return a saved model's assignment, or None for one that is read as floats."""
        record, quantization = getattr(config, "hwqat", {}), getattr(config, "quantization_config", None)
        if not record or not (quantization or "target" in record):
            return None

        def scheme_of(entry: Mapping[str, Any]) -> Scheme:
            scheme = entry.get("scheme", "a scheme")
            is_known = record["format_version"] in (FORMAT_VERSION, WITH_CACHE_VERSION)
            if not is_known or scheme.removesuffix(ASYMMETRIC) not in GRIDS:
                raise UserError(
                    f"{name} holds {scheme} in format version {record['format_version']}; this hwqat reads "
                    f"{', '.join(GRIDS)} up to version {WITH_CACHE_VERSION}. Upgrade hwqat."
                )
            dtype = getattr(torch, entry["scale_dtype"]) if "scale_dtype" in entry else config.dtype
            return make_scheme(scheme, entry["group_size"], dtype)

        main, floats = scheme_of(record), quantization["ignore"] if quantization else record["float"]
        layers = {layer: main for layer in structure.linear if layer not in floats}
        for entry in record.get("exceptions", ()):
            layers |= dict.fromkeys(entry["layers"], scheme_of(entry))
        schemes = {name if name in structure.experts else f"{name}.weight": layers[name] for name in layers}
        found = cls.of(structure, main, schemes, record.get("target", DEFAULT_TARGET))
        rounded = record.get("activations", {})
        if unknown := [one["name"] for one in rounded.values() if one["name"] not in SAVED]:
            raise UserError(f"{name} rounds its activations as {unknown[0]}, which is new. Upgrade hwqat.")
        used = (scheme for scheme in set(schemes.values()) if scheme.name in rounded)
        activations = {scheme: ActivationQuantizer.from_record(rounded[scheme.name]) for scheme in used}
        cache = record.get("kv_cache")
        kv_cache = Fp8Cache(tuple(cache["layers"]), cache["heads"], cache["head_size"]) if cache else None
        return replace(found, asked=record.get("asked"), activations=activations, kv_cache=kv_cache)


def _scheme_record(scheme: Scheme) -> dict[str, Any]:
    dtype = str(scheme.scale_dtype).removeprefix("torch.")
    return {"scheme": scheme.name, "group_size": scheme.group_size, "scale_dtype": dtype}
