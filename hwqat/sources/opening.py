"""What a folder or a hub repository is: which model, checked against its files, and under which adapter."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor
from transformers import AutoConfig

from hwqat.errors import UserError
from hwqat.models.assignment import Assignment
from hwqat.models.spec import ModelSpec, untied
from hwqat.sources.accounting import check_tensors, has_own_head, is_constant
from hwqat.sources.extras import extra_keys
from hwqat.sources.files import EXTRAS_FILE, FORMS, read_tensors, stored_tensors, weight_files
from hwqat.sources.foreign import refusal
from hwqat.sources.location import Location
from hwqat.sources.merged import differs_from_base_by, holds_adapter
from hwqat.sources.reading import reading
from hwqat.sources.saved_adapter import CONFIG, SavedAdapter
from hwqat.sources.unsupported import check_class, check_config


def open_model(location: Location, trust: bool) -> ModelSpec:
    """Return the model without any adapter. A folder's weights are checked against it."""
    name = location.name
    with reading("config", name):
        config = AutoConfig.from_pretrained(name, revision=location.revision, trust_remote_code=trust)
        check_config(name, config)
        spec = ModelSpec(name, config, trust, location.revision)
        check_class(name, config, spec.outline)
        spec.structure  # noqa: B018  # what is no language model shows here
        if getattr(config, "hwqat", {}).get("along_inputs"):
            spec.structure = replace(spec.structure, along_inputs=True)
    return check_files(spec, Path(name)) if has_model(location) else spec


def has_model(location: Location) -> bool:
    """Return whether it is a folder with a model's config and weights."""
    with reading("weights", location.name):
        return bool(location.is_folder and location.file("config.json") and weight_files(Path(location.name)))


def is_merged(adapter: SavedAdapter) -> bool:
    """Return whether the adapter lies beside weights that hold it already. Refuse if that cannot be told."""
    if not has_model(adapter.location):
        return False
    if (found := holds_adapter(adapter, adapter.folder)) is None:
        raise UserError(
            f"{adapter.name} has a model and an adapter, and nothing shows whether the adapter is merged "
            f"into those weights. If it is, move {CONFIG} out of the folder. If not, give the folder as its "
            "own base too, with base=MODEL, or for export with --base MODEL."
        )
    return found


def check_not_merged(adapter: SavedAdapter, model: Location) -> None:
    if model != adapter.location and has_model(model) and differs_from_base_by(adapter, Path(model.name)):
        raise UserError(
            f"{model.name} has the adapter {adapter.name} merged already, and would get it twice. "
            f"Give that model alone, or the adapter with {adapter.config.base_model_name_or_path}."
        )


def open_base(adapter: SavedAdapter, base: str | None, trust: bool) -> tuple[Location, ModelSpec]:
    """Open the base that the user gave, or else the model beside the adapter, or else the one it names."""
    here, named = adapter.location, adapter.config.base_model_name_or_path
    if not base and has_model(here):
        return here, open_model(here, trust)
    remedy = "Give the float model that it was trained on as base=MODEL, or for export as --base MODEL."
    if not (base or named):
        raise UserError(f"The adapter {adapter.name} names no base. {remedy}")
    try:
        location = Location.find(base or named, None if base else adapter.config.revision)
        if location != here and location.file(CONFIG) and not is_merged(SavedAdapter(location)):
            raise UserError(f"{location.name} is an adapter too. Merge it with hwqat export --format float.")
        spec = open_model(location, trust)
        read_assignment(spec)  # which refuses a later format
    except UserError as error:
        if base:
            raise
        raise UserError(f"{error}\nThe adapter {adapter.name} names it as its base. {remedy}") from error
    return location, spec


def read_assignment(spec: ModelSpec) -> Assignment | None:
    if cause := refusal(spec.name, spec.config):
        raise UserError(cause)
    return Assignment.read(spec.name, spec.config, spec.structure)


def check_has_weights(spec: ModelSpec, folder: Path) -> None:
    with reading("weights", spec.name):
        if "target" not in getattr(spec.config, "hwqat", {}) and not weight_files(folder):
            raise FileNotFoundError(f"it has no {' or '.join(FORMS)}. Save or download it again.")


def check_files(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Check the files against `spec`, and return it, untied if they hold a head of their own."""
    record, quantization = getattr(spec.config, "hwqat", {}), getattr(spec.config, "quantization_config", {})
    with reading("weights", spec.name):
        stored = stored_tensors(folder)
        if "target" in record or refusal(spec.name, spec.config):  # in a form that only their writer knows
            return spec
        extras = stored_extras(spec, folder, stored)
        check_tensors(spec, {key: x for key, x in stored.items() if key not in extras}, bool(quantization))
    if quantization or not has_own_head(spec, stored):
        return spec
    return ModelSpec(spec.name, untied(spec.config), spec.trust_remote_code, spec.revision)


def stored_extras(spec: ModelSpec, folder: Path, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    if (folder / EXTRAS_FILE).is_file():
        return read_tensors(folder / EXTRAS_FILE)
    return {key: x for key in extra_keys(spec.outline, stored) if not is_constant(key, x := stored[key])}
