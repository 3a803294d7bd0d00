"""The loop, optimizers, losses, sharding, loggers and the profiler."""

import re

from hwqat.config.torchtune.document import COMPONENT, Document
from hwqat.errors import UserError

SAME = {
    "batch_size": "train.batch_size",
    "epochs": "train.epochs",
    "max_steps_per_epoch": "train.steps_per_epoch",
    "gradient_accumulation_steps": "train.grad_accum",
    "save_every_n_steps": "train.save_every",
    "checkpointer.keep_last_n_checkpoints": "train.keep_last",
    "enable_activation_checkpointing": "train.activation_checkpointing",
    "enable_activation_offloading": "train.activation_offloading",
    "optimizer_in_bwd": "optimizer.in_backward",
    "fsdp_cpu_offload": "sharding.cpu_offload",
    "fsdp.cpu_offload": "sharding.cpu_offload",
    "data_parallel_replicate_dim": "sharding.replicas",
    **{f"optimizer.{key}": f"optimizer.{key}" for key in ("fused", "betas", "eps", "momentum")},
}
REPLACED = {
    "each block is sharded, and the rest as one, over all the ranks of a replica": (
        "custom_sharded_layers",
        "data_parallel_shard_dim",
        "fsdp_reshard_after_forward",
    ),
    "weights are always mapped from their files": ("low_cpu_ram",),
    "checkpoints are written between steps": ("enable_async_checkpointing",),
    "the copies share the compute stream": ("activation_offloading_use_streams",),
    "the backend chooses its kernels": ("cudnn_deterministic_mode", "optimizer.foreach"),
}
OPTIMIZER = re.compile(r"(Paged)?(?:_?(AdamW|Adam)(8bit|4bit|Fp8|32bit)?|(SGD))")
LABEL_LOSSES = ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss")
LOGGERS = {"TensorBoardLogger": "tensorboard", "WandBLogger": "wandb"}


def translate_training(document: Document) -> None:
    for key, native in SAME.items():
        document.honour(key, native)
    for by, keys in REPLACED.items():
        document.replace(by, *keys)
    if str(document.peek("clip_grad_norm")) == "inf":
        document.replace("the gradient norm is always logged", "clip_grad_norm")
    document.honour("clip_grad_norm", "train.clip_grad_norm")
    if document.peek("ac_mode"):
        document.native["train.activation_checkpointing"] = True
    document.replace("every block is checkpointed", "ac_mode", "ac_option")
    if document.under("compile") not in ([], ["compile"]):
        document.native["compile"] = document.flag("compile.model", True)
        document.replace("compile applies to the model's blocks", "compile")
    document.honour("compile", "compile")
    for key, reason in {
        "resize_token_embeddings": "resize the model in its folder first",
        "enable_fp8_training": "quant.scheme=fp8 trains for fp8 inference, but computes in bf16",
    }.items():
        if document.flag(key):
            raise UserError(f"{key} cannot be honoured: {reason}.")
    _translate_optimizer(document)
    _translate_schedule(document)
    _translate_logging(document)
    _translate_profiler(document)


def translate_losses(document: Document, recipe: str) -> None:
    expected: dict[str, tuple[str, ...]] = {"loss": ("DPOLoss",) if recipe == "dpo" else LABEL_LOSSES}
    if recipe == "distill":
        expected["kd_loss"] = ("ForwardKLLoss", "ForwardKLWithChunkedOutputLoss")
        document.honour("kd_ratio", "kd_ratio")
    if recipe == "dpo":
        document.honour("loss.beta", "beta")
        document.honour("loss.label_smoothing", "label_smoothing")
    for section, kinds in expected.items():
        if (kind := document.component(section)) not in (*kinds, None):
            theirs = f"{section}: {kind}"
            raise UserError(f"{theirs} is not a loss of hwqat's {recipe} recipe, which has {kinds[0]}.")
        document.replace("chunks are sized by the vocabulary", f"{section}.num_output_chunks")


def _translate_optimizer(document: Document) -> None:
    kind = document.component("optimizer") or "AdamW"
    if kind == "CPUOffloadOptimizer":
        document.native["optimizer.cpu_offload"] = True
        kind = document.component("optimizer.optimizer_class") or "AdamW"
        document.replace("gradients always move to the host too", "optimizer.offload_gradients")
    parts = OPTIMIZER.fullmatch(kind)
    if parts is None:
        raise UserError(
            f"optimizer: hwqat has no {kind}. It has AdamW, Adam and SGD, and low-bit forms of the first two."
        )
    paged, family = parts[1], (parts[2] or parts[4]).lower()
    state = (parts[3] or "").lower().replace("32bit", "")
    document.native["optimizer.name"] = name = f"{family}-{state}" if state else family
    if paged and not state:
        document.native["optimizer.cpu_offload"] = True
    if paged:
        document.note(
            f"optimizer: {name}{'' if state else ' with optimizer.cpu_offload'} stands in for {kind}."
        )
    document.honour("optimizer.lr", "optimizer.lr", 1e-3)
    document.honour("optimizer.weight_decay", "optimizer.weight_decay", 0.01 if family == "adamw" else 0)
    if document.flag("optimizer.bf16_stochastic_round"):
        document.native["train.master_weights"] = False
    elif document.native.get("dtype") == "bf16" and "lora.rank" not in document.native:
        document.note("dtype: the weights stay fp32; train.master_weights=false keeps them in bf16 alone.")


def _translate_schedule(document: Document) -> None:
    kind = document.component("lr_scheduler")
    if kind not in (None, "get_cosine_schedule_with_warmup"):
        raise UserError(f"lr_scheduler: hwqat has no {kind}. Remove it, and set optimizer.schedule.")
    if str(document.take("lr_scheduler.num_cycles", 0.5)) != "0.5":
        raise UserError("lr_scheduler.num_cycles cannot be honoured: the cosine falls once.")
    document.native["optimizer.schedule"] = "cosine" if kind else "constant"
    document.honour("lr_scheduler.num_warmup_steps", "optimizer.warmup_steps", 0)


def _translate_logging(document: Document) -> None:
    logger = LOGGERS.get(str(document.peek(f"metric_logger.{COMPONENT}")).rpartition(".")[2])
    where = {
        None: "metrics.jsonl",
        "tensorboard": "metrics.jsonl and tensorboard/",
        "wandb": "metrics.jsonl, and to W&B as WANDB_PROJECT and its like direct",
    }[logger]
    document.native["loggers"] = [logger] if logger else []
    keys = "metric_logger", "log_every_n_steps", "log_peak_memory_stats"
    document.replace(f"every step and its peak memory go to {where}", *keys)


def _translate_profiler(document: Document) -> None:
    document.component("profiler")
    if document.flag("profiler.enabled"):
        document.native["profiler.enabled"] = True
        defaults = {"wait_steps": 5, "warmup_steps": 5, "active_steps": 2, "record_shapes": True}
        for key in *defaults, "profile_memory", "with_stack":
            document.honour(f"profiler.{key}", f"profiler.{key}", defaults.get(key))
        document.honour("profiler.num_cycles", "profiler.cycles")
        others = (f"profiler.{key}" for key in ("cpu", "cuda", "xpu", "hpu", "with_flops", "output_dir"))
        document.replace("the backend chooses what to trace, into profile/", *others)
    else:
        for key in document.under("profiler"):  # honoured: with the profiler off they do nothing
            document.take(key)
