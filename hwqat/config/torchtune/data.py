"""Data set builders, tokenizers and prompt templates."""

from dataclasses import dataclass, field
from typing import Any

from hwqat.config.torchtune.document import COMPONENT, Document
from hwqat.errors import UserError


@dataclass(frozen=True)
class Builder:
    """What one of torchtune's builders assumes, unless told otherwise."""

    format: str
    source: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    subset: str | None = None


INPUT_OUTPUT = {"prompt": "input", "response": "output"}
BUILDERS = {
    "alpaca_dataset": Builder("alpaca", "tatsu-lab/alpaca"),
    "alpaca_cleaned_dataset": Builder("alpaca", "yahma/alpaca-cleaned"),
    "instruct_dataset": Builder("prompt-response", columns=INPUT_OUTPUT),
    "grammar_dataset": Builder("prompt-response", "liweili/c4_200m", INPUT_OUTPUT),
    "samsum_dataset": Builder(
        "prompt-response", "Samsung/samsum", {"prompt": "dialogue", "response": "summary"}
    ),
    "chat_dataset": Builder("chat"),
    "slimorca_dataset": Builder("chat", "Open-Orca/SlimOrca-Dedup"),
    "preference_dataset": Builder("preference"),
    "hh_rlhf_helpful_dataset": Builder("preference", "RLHFlow/HH-RLHF-Helpful-standard"),
    "stack_exchange_paired_dataset": Builder(
        "preference",
        "lvwerra/stack-exchange-paired",
        {"prompt": "question", "chosen": "response_j", "rejected": "response_k"},
    ),
    "the_cauldron_dataset": Builder("chat", "HuggingFaceM4/the_cauldron", {"messages": "texts"}),
    "llava_instruct_dataset": Builder("chat", "liuhaotian/LLaVA-Instruct-150K"),
    "multimodal_chat_dataset": Builder("chat"),
    "vqa_dataset": Builder("prompt-response", columns=INPUT_OUTPUT),
    "text_completion_dataset": Builder("text"),
    "wikitext_dataset": Builder(
        "text", "EleutherAI/wikitext_document_level", {"text": "page"}, "wikitext-103-v1"
    ),
    "cnn_dailymail_articles_dataset": Builder("text", "ccdv/cnn_dailymail", {"text": "article"}, "3.0.0"),
}
LOCAL_LOADERS = ("json", "csv", "parquet", "text")
# What goes before and after the user's turn.
TASK_TEMPLATES = {
    "QuestionAnswerTemplate": ("Question: ", "\n\nAnswer: "),
    "SummarizeTemplate": ("Summarize this dialogue:\n", "\n---\nSummary:\n"),
    "GrammarErrorCorrectionTemplate": ("Correct this to standard English: ", "\n---\nCorrected: "),
}
CHAT_TEMPLATES = ("Llama2ChatTemplate", "MistralChatTemplate", "ChatMLTemplate")


def translate_data(document: Document) -> None:
    document.native["data.train"] = _sources(document, "dataset")
    document.honour("shuffle", "data.shuffle")
    if document.peek("run_val_every_n_steps") and document.under("dataset_val"):
        document.native["data.eval"] = _sources(document, "dataset_val")
    document.honour("run_val_every_n_steps", "train.eval_every")
    document.replace("not read without run_val_every_n_steps; some training rows are held out", "dataset_val")
    document.replace("validation takes batch_size rows at once", "batch_size_val")
    document.replace("rows are padded on the right", "collate_fn")
    if document.peek("tokenizer.max_seq_len") is None and "data.max_seq_len" not in document.native:
        document.note("tokenizer.max_seq_len: unset, so data.max_seq_len has its default.")
    document.honour("tokenizer.max_seq_len", "data.max_seq_len")
    for role, (before, after) in prompt_template(document).items():
        document.native[f"data.templates.{role}"] = f"{before}{{content}}{after}"


def prompt_template(document: Document) -> dict[str, tuple[str, str]]:
    """Return what the tokenizer's template puts before and after each role's turns."""
    key = "tokenizer.prompt_template"
    name = str(document.peek(key)).rpartition(".")[2]
    if name in CHAT_TEMPLATES:
        document.replace("the chat template in the model's folder stands in", key)
    elif document.take(key) is not None:
        if name not in TASK_TEMPLATES:
            raise UserError(f"{key}: {name} is not one of torchtune's. Give a [before, after] for each role.")
        return {"user": TASK_TEMPLATES[name]}
    wraps = {role: document.take(f"{key}.{role}") for role in ("system", "user", "assistant")}
    for role, wrap in wraps.items():
        if wrap is not None and not (isinstance(wrap, list) and len(wrap) == 2):
            raise UserError(f"{key}.{role} should be [before, after].")
    return {role: (wrap[0] or "", wrap[1] or "") for role, wrap in wraps.items() if wrap}


def translate_tokenizer(document: Document) -> None:
    document.refuse("rows are always cut on the right", "tokenizer.truncation_type", unless="right")
    document.refuse("put the tokens in the folder's own tokenizer", "tokenizer.special_tokens_path")
    sizes = (f"tokenizer.{key}" for key in ("image_size", "tile_size", "patch_size", "max_num_tiles"))
    document.replace("the processor in the model's folder stands in, and data.image_options sets it", *sizes)
    files = (f"tokenizer.{key}" for key in (COMPONENT, "path", "merges_file", "merges_path"))
    document.replace("the tokenizer and chat template in the model's folder stand in", *files)


def _sources(document: Document, section: str) -> list[str]:
    """Return the sources of a section, which is one builder or a list of them to concatenate."""
    components = (key for key in document.under(section) if key.endswith(COMPONENT))
    members = [key.removesuffix(f".{COMPONENT}") for key in components]
    if not members:
        raise UserError(f"{section} needs a {COMPONENT}, such as torchtune.datasets.alpaca_dataset.")
    return [source for member in members for source in _source(document, member)]


def _source(document: Document, section: str) -> list[str]:
    name = document.component(section)
    if name not in BUILDERS:
        raise UserError(f"{section}: {name} is not one of torchtune's data sets ({', '.join(BUILDERS)}).")
    builder = BUILDERS[name]

    def agree(native: str, value: Any, key: str) -> None:
        """Set a native key, and refuse a second value: hwqat has one setting for all the sources."""
        if value is not None and document.native.setdefault(native, value) != value:
            raise UserError(f"{section}.{key} differs between the data sets, which must agree on it.")

    if document.native.setdefault("data.format", builder.format) != builder.format:
        document.native["data.format"] = "auto"
    for part, column in _columns(document, section, builder).items():
        agree(f"data.columns.{part}", column, "column_map")
    if builder.format == "alpaca":
        document.native["data.alpaca_prompt"] = True
    if builder.format != "text":
        on_input = document.flag(f"{section}.train_on_input", builder.format == "alpaca")
        agree("data.train_on_input", on_input, "train_on_input")
    if not section.startswith("dataset_val"):
        agree("data.packed", document.flag(f"{section}.packed"), "packed")
    agree("data.system", document.take(f"{section}.new_system_prompt"), "new_system_prompt")
    agree("data.max_seq_len", document.take(f"{section}.max_seq_len"), "max_seq_len")
    for key in "image_dir", "images_dir":
        agree("data.image_dir", document.take(f"{section}.{key}"), key)
    document.refuse("the tag for an image is <image>", f"{section}.image_tag", unless="<image>")
    if not document.flag(f"{section}.add_eos", True):
        document.note(f"{section}.add_eos: a row of text always ends with the end-of-text token.")
    packing = f"{section}.split_across_pack", f"{section}.packed"
    document.replace("samples are packed whole, and for training only", *packing)
    document.replace("recognised from the rows", f"{section}.conversation_style")
    document.refuse("save the rows that you want to a file", f"{section}.filter_fn", f"{section}.data_dir")
    return _locations(document, section, builder)


def _columns(document: Document, section: str, builder: Builder) -> dict[str, str]:
    parts = {"conversations": "messages", "texts": "messages", "image": "images"}
    if builder.format == "prompt-response":
        parts |= {theirs: ours for ours, theirs in INPUT_OUTPUT.items()}
    columns = {}
    for key in document.under(f"{section}.column_map"):
        if (column := document.take(key)) is not None:
            part = key.rpartition(".")[2]
            columns[parts.get(part, part)] = column
    for key, part in ("conversation_column", "messages"), ("column", "text"):
        if column := document.take(f"{section}.{key}"):
            columns[part] = column
    return {part: column for part, column in (builder.columns | columns).items() if part != column}


def _locations(document: Document, section: str, builder: Builder) -> list[str]:
    source = document.take(f"{section}.source", builder.source)
    split = document.take(f"{section}.split", "train")
    if not source:
        raise UserError(f"{section}.source is missing.")
    if source not in LOCAL_LOADERS:
        document.refuse(f"set source to one of {', '.join(LOCAL_LOADERS)}", f"{section}.data_files")
        subset = document.take(f"{section}.name") or document.take(f"{section}.subset", builder.subset)
        name = f"{source}:{subset}" if subset else source
        return [f"{name}:{split}" if subset or split != "train" else name]
    name, bracket, part = str(split).partition("[")
    files = document.take(f"{section}.data_files") or document.take(f"{section}.data_files.{name}")
    document.replace("only the split that is asked for is read", f"{section}.data_files")
    if not files:
        raise UserError(f"{section}.source={source} needs {section}.data_files.")
    files = files if isinstance(files, list) else [files]
    if bracket and len(files) > 1:
        document.note(f"{section}.split: each of the files is sliced by itself.")
    if source == "text":
        document.note(f"{section}.source=text: the file is one stream cut into blocks, not a row a line.")
    return [f"{file}:train[{part}" if bracket else str(file) for file in files]
