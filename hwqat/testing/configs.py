"""Shrinking the default config of any model type, by what its fields are called."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from hwqat.testing.families import CHANGES
from hwqat.testing.text import VOCABULARY

DEPTHS = r"(num_hidden|num|n|(num_)?(en|de)coder|num_global)_layers|n_layer|layers|depth|num_blocks"
# The first pattern that matches a field gives the most that it may be.
LIMITS = {
    DEPTHS: 2,
    r"vocab_size(_per_layer_input)?|(unpadded|decoder)_vocab_size": VOCABULARY,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 256,
    r".*_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k": 2,
    r"(n_routed|num_local|num|moe_num)_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"(swa_)?num_key_value_heads|num_kv_heads|num_query_groups|linear_num_key_heads": 2,
    r"mamba_(num|n)_heads": 8,
    r"mamba_(head_?dim|d_head)|linear_(key_|value_)?head_dim": 32,
    r".*heads?|o_groups": 4,
    r".*state_size|mamba_d_state|(mamba_)?chunk_size": 16,
    r".*(moe|shared?|expert).*(intermediate_size|ffn_hidden_size|expert_dim)": 64,
    r".*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|d_inner|dff|dim_ff|mlp_dim|mamba_d_ssm": 128,
    r".*(hidden_(size|dim)|_rank|lowrank|embed(ding)?_(dim|size)|(in|out)(put)?_dim)(_per_layer_input)?": 64,
    r"d_model|n_embd|emb_dim|lru_width|projection_dim|word_embed_proj_dim|dim_model_base": 64,
    r".*_channels?|codebook_dim": 64,
    r".*vocab(_size(_base)?)?|codebook_size": 128,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
COMMON = {"initializer_range": 0.1, "tie_word_embeddings": True, "is_encoder_decoder": False}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


def tiny_config(family: str, changes: Mapping[str, Any]) -> Any:
    return _shrunk(CONFIG_MAPPING[family], None, changes, is_text=True)


def merged(entries: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    both = [key for key in changes if key.endswith("_config") and entries.get(key) and changes[key]]
    return {**entries, **changes} | {key: merged(entries[key], changes[key]) for key in both}


def _shrunk(kind: Any, usual: Any, changes: Mapping[str, Any], is_text: bool) -> Any:
    usual = usual or kind()
    changes = merged(CHANGES.get(usual.model_type, {}), changes)
    accepted = inspect.signature(kind.__init__).parameters
    given: dict[str, Any] = {}
    for key in accepted:
        value = vars(usual).get(kind.attribute_map.get(key, key), vars(usual).get(key))
        most = next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, key)), None)
        if type(value) is int and most is not None:
            given[key] = min(value, most)
        elif type(value) is int and re.search(r"token_(id|index)$", key) and value >= VOCABULARY:
            given[key] = VOCABULARY - 1 - len([one for one in given if "token_i" in one])
    has_text = is_text and "text_config" in kind.sub_configs
    if is_text:
        given |= {"tie_word_embeddings": True} if has_text else COMMON | TOKENS
        given |= {key: True for key in ("is_decoder", "causal") if key in accepted and not has_text}
        given |= {"num_key_value_heads": 4} if vars(usual).get("kv_lora_rank") else {}
        given |= {"is_encoder_decoder": True} if usual.is_encoder_decoder and kind.sub_configs else {}
    for key, part_kind in kind.sub_configs.items():
        part, own = getattr(usual, key, None), changes.get(key, {})
        if own is not None and (isinstance(part, PreTrainedConfig) or own):
            own = dict(own)
            if model_type := own.pop("model_type", None):
                part = AutoConfig.for_model(model_type)
            part = _shrunk(type(part) if part else part_kind, part, own, key == "text_config")
            changes = changes | {key: part}
    return _with_each_kind_of_block(kind, usual, given, changes)


def _with_each_kind_of_block(kind: Any, usual: Any, given: dict[str, Any], changes: dict[str, Any]) -> Any:
    """Return a config with the family's first blocks if they show every kind, or else one of each."""
    depth, entries = getattr(usual, "num_hidden_layers", 0), usual.to_dict()
    accepted = inspect.signature(kind.__init__).parameters
    lists = {key: one for key, one in entries.items() if isinstance(one, list | tuple) and key in accepted}
    lists = {key: one for key, one in lists.items() if len(one) == depth}
    types = [key for key in lists if "type" in key]

    def kinds(config: Any) -> list[str]:
        rows = zip(*(getattr(config, key) for key in types), strict=True)
        return [re.sub("sliding|chunked", "full", str(row)) for row in rows]

    if changes.keys() & {*types, "num_hidden_layers"} or not lists:
        return kind(**given | changes)
    with suppress(Exception):  # a config's own checks raise many types
        config = kind(**given | changes)
        if set(kinds(config)) == set(kinds(usual)) and all(len(getattr(config, key)) == 2 for key in lists):
            return config
    places = sorted({kinds(usual).index(one) for one in kinds(usual)})
    places = places if places[1:] else [0, depth - 1]
    given |= {key: len(places) for key in given if re.fullmatch(DEPTHS, key)}
    return kind(**given | {key: [value[at] for at in places] for key, value in lists.items()} | changes)
