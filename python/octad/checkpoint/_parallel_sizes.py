"""How well a model divides among each number of tensor-parallel ranks."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from octad.checkpoint import _paths
from octad.checkpoint._inventory import Item
from octad.checkpoint._settings import Settings, is_integer

RANK_COUNTS = (*range(1, 17), 32, 64)

ALIGNED, CUTS_BLOCKS, PADDED = "aligned", "cuts_blocks", "padded"

_BY_COLUMNS = re.compile(r"o_proj|out_proj|c_proj|dense|wo|down_proj|output_linear|w2|fc2|dense_4h_to_h")
_BY_KV_HEADS = re.compile(r"[kv]_proj|w[kv]")
_BY_ROWS = re.compile(r"q_proj|q_b_proj|kv_b_proj|wq|gate_proj|up_proj|w[13]|fc1|c_fc|dense_h_to_4h|query_key_value")


class _Split(NamedTuple):
    """A dimension that is dealt out in equal shares, of which there are at most `most`."""

    size: int
    block: int
    most: int = max(RANK_COUNTS)


def parallel_sizes(items: Iterable[Item], text: Settings) -> dict[str, list[int]]:
    """The counts whose cuts all fall between blocks, those that cut some, and those that need padding."""
    heads = text.get("num_attention_heads") or text.get("n_head")
    heads = int(heads) if is_integer(heads) and heads > 0 else None
    kv_heads = text.get("num_key_value_heads")
    kv_heads = int(kv_heads) if is_integer(kv_heads) and kv_heads > 0 else heads
    splits = {split for item in items for split in _splits(item, heads, kv_heads)}
    sizes: dict[str, list[int]] = {ALIGNED: [], CUTS_BLOCKS: [], PADDED: []}
    for ranks in RANK_COUNTS if splits else ():
        shares = [(split, min(ranks, split.most)) for split in splits]
        divides_heads = (heads or 0) % ranks == 0 and (not kv_heads or max(ranks, kv_heads) % min(ranks, kv_heads) == 0)
        if not divides_heads or any(split.size % count for split, count in shares):
            sizes[PADDED].append(ranks)
        elif any(count > 1 and split.size // count % split.block for split, count in shares):
            sizes[CUTS_BLOCKS].append(ranks)
        else:
            sizes[ALIGNED].append(ranks)
    return sizes


def _splits(item: Item, heads: int | None, kv_heads: int | None) -> list[_Split]:
    # Every rank has all of a vision tower, and of DeepSeek's indexer.
    if _paths.is_outside_text_model(item.path) or ".indexer." in item.path:
        return []
    name, (rows, cols) = item.path.rpartition(".")[2], item.shape[-2:]
    block_rows, block_cols = (1, 1) if item.storage is None else map(abs, item.storage.scheme.weights.block)
    if _BY_COLUMNS.fullmatch(name):
        # With act-order a group's columns lie anywhere, so that every cut goes through it.
        return [_Split(cols, cols if item.storage is not None and item.storage.has_act_order else block_cols)]
    if _BY_KV_HEADS.fullmatch(name) and kv_heads:
        return [_Split(rows, block_rows, kv_heads)]
    if name in _paths.FUSED_ATTENTION and heads and kv_heads:
        head_size = rows // (heads + 2 * kv_heads)
        return [_Split(heads * head_size, block_rows), _Split(kv_heads * head_size, block_rows, kv_heads)]
    if name in ("gate_up_proj", "input_linear") and item.storage is not None:
        return [_Split(rows // 2, block_rows)]
    return [_Split(rows, block_rows)] if _BY_ROWS.fullmatch(name) else []
