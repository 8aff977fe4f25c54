"""Which rows or columns of a layer belong to a tensor-parallel rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from octad._checks import INT64_MAX, check_int, refuse
from octad._layout import ceil_div


class Span(NamedTuple):
    """The indices from `start` up to `stop`, then zeros until there are `size` in all."""

    start: int
    stop: int
    size: int

    @property
    def indices(self) -> range:
        return range(self.start, self.stop)


Cut: TypeAlias = Span | range | slice | None
Cuts: TypeAlias = Cut | list[Span] | list[range] | list[slice]


def as_span(cut: Cut, extent: int) -> Span:
    """Within a dimension of that extent. Whatever lies past its end becomes padding."""
    if cut is None:
        return Span(0, extent, extent)
    if not isinstance(cut, Span):
        if not isinstance(cut, (range, slice)) or cut.step not in (None, 1):
            refuse("read", "cut", "a range or a slice without a step", repr(cut))
        start = cut.start or 0
        stop = max(extent, start) if cut.stop is None else cut.stop
        cut = Span(start, stop, stop - start)
    if not 0 <= cut.start <= cut.stop <= cut.start + cut.size:
        refuse("read", "cut", "a start from 0 on, and a stop that is not before it", f"{cut.start} to {cut.stop}")
    return Span(min(cut.start, extent), min(cut.stop, extent), cut.size)


def as_spans(cuts: Cuts, extent: int) -> list[Span]:
    listed: Sequence[Cut] = cuts if isinstance(cuts, list) else [cuts]
    return [as_span(cut, extent) for cut in listed or [range(0)]]


@dataclass(frozen=True)
class Shard:
    """One of several ranks. Sizes are those of the whole model, and every rank gets spans of the same size.

    With `is_presharded` the files hold only this rank's part, padding included, and the spans count within that.
    """

    rank: int = 0
    ranks: int = 1
    is_presharded: bool = False

    def __post_init__(self) -> None:
        check_int("Shard", "ranks", self.ranks, 1, INT64_MAX)
        check_int("Shard", "rank", self.rank, 0, self.ranks - 1)

    def split(self, size: int, multiple: int = 1) -> Span:
        """An equal share, rounded up to `multiple`. The last ranks have the padding."""
        return self.merged([size], multiple)[0]

    def merged(self, sizes: Sequence[int], multiple: int = 1) -> list[Span]:
        """A share of each of the parts that one stored layer holds, such as gate and up."""
        check_int("Shard", "multiple", multiple, 1, INT64_MAX)
        shares = [_share(size, self.rank, ceil_div(size, self.ranks * multiple) * multiple) for size in sizes]
        return self._in_file(shares, sizes)

    def heads(self, heads: int, kv_heads: int, head_size: int) -> tuple[Span, Span]:
        """The rows of the queries, which are the columns of the output projection, and those of keys and values."""
        queries, keys = self._heads(heads, kv_heads, head_size)
        return self._in_file([queries], [0])[0], self._in_file([keys], [0])[0]

    def qkv(self, heads: int, kv_heads: int, head_size: int) -> list[Span]:
        """The same rows of a layer that is stored fused."""
        queries, keys = self._heads(heads, kv_heads, head_size)
        return self._in_file([queries, keys, keys], [count * head_size for count in (heads, kv_heads, kv_heads)])

    def vocabulary(self, size: int, added: int = 0, pad_to: int = 64) -> list[Span]:
        """The ids of the original tokens, then those of the added ones, each padded to a multiple of `pad_to`."""
        check_int("Shard", "pad_to", pad_to, 1, INT64_MAX)
        if any(ceil_div(count, pad_to) * pad_to % self.ranks for count in (size, added)):
            pad_to *= self.ranks
        shares = [_share(count, self.rank, ceil_div(count, pad_to) * pad_to // self.ranks) for count in (size, added)]
        return self._in_file(shares, [size, added])

    def _heads(self, heads: int, kv_heads: int, head_size: int) -> tuple[Span, Span]:
        """A KV head stays with its queries: on one rank, or repeated on each of the ranks that share them."""
        check_int("Shard", "kv_heads", kv_heads, 1, INT64_MAX)
        if heads % kv_heads != 0:
            refuse("Shard", "heads", f"a multiple of the {kv_heads} KV heads", heads)
        group, replicas = heads // kv_heads, max(self.ranks // kv_heads, 1)
        keys = _share(kv_heads, self.rank // replicas, ceil_div(kv_heads, self.ranks))
        own = _share((keys.stop - keys.start) * group, self.rank % replicas, ceil_div(keys.size * group, replicas))
        queries = Span(keys.start * group + own.start, keys.start * group + own.stop, own.size)
        return Span(*(count * head_size for count in queries)), Span(*(count * head_size for count in keys))

    def _in_file(self, shares: Sequence[Span], sizes: Sequence[int]) -> list[Span]:
        """Moves each part's share to where the file has it, behind the parts before."""
        spans, offset = [], 0
        for share, size in zip(shares, sizes, strict=True):
            start, stop = (0, share.stop - share.start) if self.is_presharded else share[:2]
            spans.append(Span(offset + start, offset + stop, share.size))
            offset += share.size if self.is_presharded else size
        return spans


def _share(extent: int, place: int, size: int) -> Span:
    return Span(min(place * size, extent), min((place + 1) * size, extent), size)
