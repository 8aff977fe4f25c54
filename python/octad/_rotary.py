"""Rotary position embedding, and its table."""

import torch
from torch import Tensor

from octad import _ops
from octad._checks import INT64_MAX, check_choice, check_dtype, check_int, check_number, check_tensor, refuse
from octad._layout import INDEX_DTYPES


def rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    table: Tensor,
    *,
    pairing: str = "halves",
    offsets: Tensor | None = None,
    head_size: int | None = None,
) -> None:
    """Turns the first `d` elements of each head of `query` and `key` in place, by row `positions + offsets` of `table`.

    Both are `[tokens, heads, head size]`, or `[tokens, heads * head_size]`. A row of `table` holds `d / 2` cosines,
    then the sines. `halves` pairs element i with i + d / 2 (NeoX), and `neighbours` 2i with 2i + 1 (GPT-J).
    """
    check_tensor("rotary", "positions", positions, INDEX_DTYPES)
    check_tensor("rotary", "table", table)
    check_choice("rotary", "pairing", pairing, ("halves", "neighbours"))
    if offsets is not None:
        check_tensor("rotary", "offsets", offsets, INDEX_DTYPES)
    if head_size is not None:
        check_int("rotary", "head_size", head_size, 1, INT64_MAX)
    query_heads = _as_heads("query", query, head_size)
    key_heads = None if key is None else _as_heads("key", key, head_size)
    _ops.rotary(positions, query_heads, key_heads, table, pairing == "neighbours", offsets)
    _ops.note_writes(query, key)


def rotary_table(
    positions: int,
    size: int,
    *,
    base: float = 10000.0,
    factor: float = 1.0,
    original_positions: int = 4096,
    extrapolation_factor: float = 1.0,
    attention_factor: float = 1.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    mscale: float = 1.0,
    mscale_all_dim: float = 0.0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Tensor:
    """The table `[positions, size]` for `rotary`, computed on the CPU and moved to `device`.

    With a `factor` it is DeepSeek's YaRN for a model that was trained on `original_positions`.
    """
    operation = "rotary_table"
    check_int(operation, "positions", positions, 0, INT64_MAX)
    check_int(operation, "size", size, 0, INT64_MAX)
    if size % 2 != 0:
        refuse(operation, "size", "an even number", size)
    check_int(operation, "original_positions", original_positions, 1, INT64_MAX)
    check_dtype(operation, "dtype", dtype)
    stretch = {
        "factor": factor,
        "extrapolation_factor": extrapolation_factor,
        "attention_factor": attention_factor,
        "beta_fast": beta_fast,
        "beta_slow": beta_slow,
        "mscale": mscale,
        "mscale_all_dim": mscale_all_dim,
    }
    for name, value in {"base": base, **stretch}.items():
        check_number(operation, name, value)
    table = torch.empty((positions, size), dtype=dtype, device="cpu")
    _ops.rotary_table(base, original_positions, *stretch.values(), table)
    return table if device is None else table.to(device=device)


def _as_heads(argument: str, heads: Tensor, head_size: int | None) -> Tensor:
    """Always a view. The core checks the rest of the shape."""
    check_tensor("rotary", argument, heads)
    if head_size is None:
        if heads.dim() == 2:
            refuse("rotary", "head_size", f"an integer, since {argument} has 2 dimensions", None)
        return heads
    if heads.dim() == 2 and heads.shape[1] % head_size == 0:
        return heads.unflatten(1, (heads.shape[1] // head_size, head_size))  # type: ignore[no-any-return]
    if heads.dim() != 3 or heads.shape[2] != head_size:
        expected = f"shape [tokens, heads, {head_size}] or [tokens, heads * {head_size}]"
        refuse("rotary", argument, expected, list(heads.shape))
    return heads
