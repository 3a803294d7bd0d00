"""A torchtune config and recipe name to hwqat's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hwqat.config.torchtune import data, model, training
from hwqat.config.torchtune.document import COMPONENT, Document
from hwqat.errors import UserError, first_few

# hwqat's own keys, which may be given beside torchtune's, and win.
NATIVE = (
    *("data", "train", "quant", "lora", "sharding"),
    *("objective", "loggers", "trust_remote_code", "report_samples"),
    *(f"optimizer.{key}" for key in ("name", "schedule", "warmup_steps", "in_backward", "cpu_offload")),
)


@dataclass(frozen=True)
class Translation:
    recipe: str
    settings: dict[str, Any]
    """hwqat's settings, by dotted key."""
    notes: list[str] = field(default_factory=list)
    """A note for each key that is replaced, saying by what."""
    device: str | None = None
    resume: bool = False


def translate(
    settings: Mapping[str, Any], overrides: Sequence[str] = (), recipe: str | None = None
) -> Translation:
    """Translate a torchtune config. Without a `recipe`, its own keys tell which one it is for."""
    document = Document(settings, overrides)
    model.refuse_other_kinds(document)
    document.interpolate()
    model.refuse_model_parallelism(document)
    own = {key: document.take(key) for key in document.under(*NATIVE)}
    fitting = _fitting_recipe(document)
    recipe = recipe or fitting
    if recipe != fitting:
        raise UserError(f"This torchtune config is for the recipe {fitting}, not {recipe}.")

    trains = recipe not in ("eval", "generate", "quantize")
    document.native["model"] = folder = model.checkpoint_folder(document, "checkpointer")
    output_dir = document.take("output_dir")
    document.honour("checkpointer.output_dir", "output_dir", output_dir)
    if output_dir not in (None, document.native.get("output_dir")):
        document.note("output_dir: everything goes to checkpointer.output_dir.")
    if document.under("seed") and document.peek("seed") is None:
        document.note("seed: 0 stands in for a random one, so that the run can be repeated.")
    document.honour("seed", "seed")
    document.honour("dtype", "dtype")
    document.replace("progress and notes always go to stderr", "log_level")
    model.translate_builder(document, trains)
    if recipe in ("qat", "qat-lora", "quantize"):
        model.translate_quantizer(document)
    if trains:
        _translate_training(document, recipe)
    elif recipe != "quantize":
        model.check_already_quantized(document, folder)
        document.replace("the cache is always on", "enable_kv_cache")
        (_translate_eval if recipe == "eval" else _translate_generate)(document)
    data.translate_tokenizer(document)
    document.take("quantizer")  # null, or it would have chosen another recipe
    device, resume = document.take("device"), document.flag("resume_from_checkpoint")
    if left := document.left():
        raise UserError(f"{first_few(left, 8)}: not a key of torchtune's {recipe} configs that hwqat knows.")
    return Translation(recipe, document.native | own, document.notes, device, resume)


def _fitting_recipe(document: Document) -> str:
    quantizes = any(document.peek(key) for key in document.under("quantizer"))
    if not document.under("dataset", "optimizer"):
        return "eval" if document.under("tasks") else "generate" if document.under("prompt") else "quantize"
    if document.under("teacher_checkpointer"):
        return "distill"
    if document.under("ref_checkpointer") or ".rlhf." in str(document.peek(f"loss.{COMPONENT}")):
        return "dpo"
    if model.has_adapters(document):
        return "qat-lora" if quantizes else "lora"
    return "qat" if quantizes else "full"


def _translate_training(document: Document, recipe: str) -> None:
    native = document.native
    data.translate_data(document)
    training.translate_training(document)
    training.translate_losses(document, recipe)
    if recipe in ("qat", "qat-lora"):
        native["objective"] = "labels"
        document.honour("fake_quant_after_n_steps", "quant.start_step")
    if document.flag("save_adapter_weights_only"):
        document.note("save_adapter_weights_only: adapter/ is written, and the merged model/ too.")
        if recipe == "qat-lora":
            native["quant.init"] = "rtn"
    if recipe == "distill":
        native["teacher"] = model.checkpoint_folder(document, "teacher_checkpointer")
        document.replace("the teacher's architecture comes from its folder", "teacher_model")
    if recipe == "dpo" and "lora.rank" not in native:
        native["lora"] = None
    if document.under("ref_checkpointer"):
        reference = model.checkpoint_folder(document, "ref_checkpointer")
        if reference.rstrip("/") != native["model"].rstrip("/"):
            raise UserError(
                "ref_checkpointer.checkpoint_dir cannot be honoured: the reference is the model that "
                "training starts from, so it must equal checkpointer.checkpoint_dir."
            )


def _translate_eval(document: Document) -> None:
    for key in "tasks", "limit", "batch_size", "include_path":
        document.honour(key, key)
    document.honour("max_seq_length", "max_length")
    # torchtune's config has the first name, and its recipe reads the second.
    document.native["chat"] = document.flag("apply_chat_template") | document.flag("chat_template")
    document.replace("lm-eval writes the prompts", "tokenizer.max_seq_len", "tokenizer.prompt_template")


def _translate_generate(document: Document) -> None:
    document.honour("prompt.user.image", "images")
    wraps = data.prompt_template(document)
    turns = {
        "user": document.take("prompt") or document.take("prompt.user") or document.take("prompt.user.text"),
        "system": document.take("prompt.system"),
    }
    for role, native in ("user", "prompt"), ("system", "system"):
        if turns[role] is not None:
            document.native[native] = str(turns[role]).join(wraps.get(role, ("", "")))
    for key in "max_new_tokens", "temperature", "top_k":
        document.honour(key, key)
    document.refuse("the model's own chat template is used", "instruct_template", "chat_format")
    document.replace("the model's own context is the limit", "tokenizer.max_seq_len")
