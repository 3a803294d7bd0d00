"""Checkpointers, model builders and quantizers."""

import re
from pathlib import Path

from hwqat.config.torchtune import vision
from hwqat.config.torchtune.document import COMPONENT, Document
from hwqat.errors import UserError

SCHEMES = {"Int8DynActInt4Weight": "w4a8", "Int4WeightOnly": "w4a16"}
TO_QUANTIZED = "Point checkpointer.checkpoint_dir at the model/ folder that `hwqat run quantize` writes"
TO_HUGGING_FACE = (
    "hwqat reads Hugging Face folders, with config.json and safetensors. Download that form of the model "
    "with `hf download`, or have torchtune save it with FullModelHFCheckpointer"
)


def refuse_other_kinds(document: Document) -> None:
    """Refuse a PPO config. Call it first, so that the error names the method and not one of its keys."""
    if document.under("policy_model", "ppo_epochs") or "PPO" in str(document.peek(f"loss.{COMPONENT}")):
        raise UserError(
            "This config is for PPO, which hwqat does not have. Its dpo recipe learns from preferences."
        )


def refuse_model_parallelism(document: Document) -> None:
    for kind in "tensor", "context":
        size = document.take(f"{kind}_parallel_dim")
        # torchtune's distributed generation has no such key: it is tensor parallel over all its ranks.
        plan_runs = kind == "tensor" and document.under("prompt") and document.under("tensor_parallel_plan")
        if str(size) not in ("None", "1") or plan_runs:
            key = f"{kind}_parallel_dim={size}" if size else "tensor_parallel_plan"
            raise UserError(
                f"{key} asks for {kind} parallel work, but hwqat only shards, with FSDP. Remove it."
            )
    document.replace("no effect without tensor parallelism", "tensor_parallel_plan")


def checkpoint_folder(document: Document, section: str) -> str:
    kind = document.component(section)
    files = " ".join(str(document.peek(key)) for key in document.under(f"{section}.checkpoint_files"))
    if ".ckpt" in files or re.search(r"-(8da4w|4w)\b", files):
        raise UserError(f"{section}.checkpoint_files is a model that torchtune quantized. {TO_QUANTIZED}.")
    if kind != "FullModelHFCheckpointer":
        formats = {"FullModelMetaCheckpointer": "Meta's", "FullModelTorchTuneCheckpointer": "torchtune's own"}
        what = (
            f"reads {formats[kind]} format" if kind in formats else "is not a checkpointer that hwqat knows"
        )
        raise UserError(f"{section}: {kind} {what}. {TO_HUGGING_FACE}.")
    if re.search(r"\.pth?\b", files):
        what = "are in Meta's or torchtune's own format"
        raise UserError(f"{section}.checkpoint_files {what}. {TO_HUGGING_FACE}.")
    reason = "torchtune's training state cannot be resumed. Start from the epoch folder that it saved"
    document.refuse(reason, f"{section}.recipe_checkpoint", f"{section}.adapter_checkpoint")
    folder = document.take(f"{section}.checkpoint_dir")
    if not folder:
        raise UserError(f"{section}.checkpoint_dir is missing, and the model comes from that folder.")
    described = (f"{section}.{key}" for key in ("checkpoint_files", "model_type", "safe_serialization"))
    document.replace("the folder's own config.json and index stand in", *described)
    if section != "checkpointer":
        document.replace("nothing is written for this model", f"{section}.output_dir")
    return str(folder)


def has_adapters(document: Document) -> bool:
    return bool(re.search(r"(^|\.)q?lora_\w+$", str(document.peek(f"model.{COMPONENT}"))))


def translate_builder(document: Document, trains: bool) -> None:
    if (adapters := has_adapters(document)) and trains:
        _translate_adapters(document)
    builder = str(document.take(f"model.{COMPONENT}"))
    if trains and vision.is_vision(builder):
        parts = vision.trained_parts(document, builder, adapters)
        if adapters:
            document.native["lora.targets"] = vision.within(parts, document.native["lora.targets"])
        else:
            document.native["train.targets"] = [*parts, "lm_head"] if "language_model" in parts else parts
    if not builder.startswith("torchtune.models.") or re.search(r"classifier|reward|\.clip\.", builder):
        raise UserError(
            f"model: {builder} is not one of torchtune's language models. The model comes from "
            "checkpointer.checkpoint_dir, so set that to change it."
        )
    document.replace("the architecture comes from the folder's config.json", *document.under("model"))


def _translate_adapters(document: Document) -> None:
    builder = str(document.peek(f"model.{COMPONENT}"))
    attention = document.take("model.lora_attn_modules", [])
    if not isinstance(attention, list):
        raise UserError("model.lora_attn_modules should be a list, such as [q_proj, v_proj].")
    targets = ["o_proj" if name == "output_proj" else name for name in attention]
    if ".phi" in builder and set(targets) - {"o_proj"}:
        targets = ["qkv_proj", *({"o_proj"} & set(targets))]
        document.note("model.lora_attn_modules: Phi's query, key and value are one layer, with one adapter.")
    if document.flag("model.apply_lora_to_mlp"):
        targets.append("mlp")
    if not targets:
        raise UserError(
            "model.lora_attn_modules is empty and apply_lora_to_mlp is off, so nothing would be trained."
        )
    if document.flag("model.apply_lora_to_output"):
        document.note("model.apply_lora_to_output: the head stays frozen, with no adapter.")
    document.native |= {
        "lora.targets": targets,
        "lora.dora": document.flag("model.use_dora"),
        "lora.quantize_base": document.flag("model.quantize_base", ".qlora_" in builder),
    }
    if document.native["lora.quantize_base"]:
        document.note("model: the frozen base is kept in w4a16 in place of NF4.")
    document.honour("model.lora_rank", "lora.rank", 8)
    document.honour("model.lora_alpha", "lora.alpha", 16)
    has_dropout = str(document.peek("model.lora_dropout")).strip("0.") not in ("", "None")
    if has_dropout and document.under("quantizer"):
        instead = "none, because the adapter is merged into the weight before rounding"
        document.replace(instead, "model.lora_dropout")
    document.honour("model.lora_dropout", "lora.dropout")


def translate_quantizer(document: Document) -> None:
    kind = document.component("quantizer")
    if kind is None:
        raise UserError("This recipe needs a quantizer, such as Int8DynActInt4WeightQATQuantizer.")
    name = re.fullmatch(rf"({'|'.join(SCHEMES)})(QAT)?Quantizer(ModuleSwap)?", kind)
    if name is None:
        remedy = "Use one of torchtune's int4 quantizers."
        raise UserError(f"quantizer: {kind} is not one that hwqat knows. {remedy}")
    document.native["quant.scheme"] = SCHEMES[name[1]]
    usual_size = 128 if kind == "Int4WeightOnlyQuantizer" else 256
    document.honour("quantizer.groupsize", "quant.group_size", usual_size)
    if name[1] == "Int4WeightOnly":
        document.note(
            "quantizer: symmetric w4a16 in compressed-tensors stands in for the tile-packed format."
        )
    details = "precision", "scales_precision", "inner_k_tiles", "padding_allowed"
    keys = (f"quantizer.{key}" for key in details)
    document.replace("scales have the model's dtype, and nothing is padded", *keys)


def check_already_quantized(document: Document, folder: str) -> None:
    """Refuse a quantizer beside a float model. To eval and generate, it says how to read the weights."""
    if any(document.peek(key) for key in document.under("quantizer")):
        config = Path(folder).expanduser() / "config.json"
        if not (config.is_file() and b"quantization_config" in config.read_bytes()):
            raise UserError(f"quantizer is set, but {folder} holds no quantized model. {TO_QUANTIZED}.")
    document.replace("the scheme is read from the model's folder", "quantizer")
