"""A block's routed experts, whether each is stored as layers of its own or all in two stacks."""

import re
from collections.abc import Iterator, Mapping

from octad._qtensor import QTensor
from octad._scheme import Scheme
from octad.checkpoint import _paths
from octad.checkpoint._error import CheckpointError
from octad.checkpoint._files import Files, Reader
from octad.checkpoint._joining import Weights, fuse, in_rows_of, stack_as_read
from octad.checkpoint._layer import Layer, with_input_scale
from octad.checkpoint._sharding import Cut, Span, as_span

_MEMBER = re.compile(r"(.*\bexperts)\.(?:(\d{1,9})\.)?(gate_proj|up_proj|gate_up_proj|down_proj|w[123])")

# An expert's layers, the down projection last.
_NAMINGS = (*_paths.EXPERT_NAMINGS, ("gate_up_proj", "down_proj"))


def group_experts(layers: Mapping[str, Layer]) -> dict[str, dict[tuple[int | None, str], Layer]]:
    """The layers under each `experts`, by their expert's number, if they are not stacked, and their own name."""
    blocks: dict[str, dict[tuple[int | None, str], Layer]] = {}
    for path, layer in layers.items():
        if match := _MEMBER.fullmatch(path):
            blocks.setdefault(match[1], {})[None if match[2] is None else int(match[2]), match[3]] = layer
    return blocks


def absent_layers(path: str, members: Mapping[tuple[int | None, str], Layer], count: int) -> Iterator[str]:
    """The paths that a block of at least `count` experts needs beside `members`."""
    numbers = {number for number, _ in members if number is not None}
    for number in range(max(count, max(numbers) + 1)) if numbers else [None]:
        for name in _naming(members):
            if (number, name) not in members:
                yield f"{path}.{name}" if number is None else f"{path}.{number}.{name}"


def _naming(members: Mapping[tuple[int | None, str], Layer]) -> tuple[str, ...]:
    names = {name for _, name in members}
    return max(_NAMINGS, key=lambda naming: len(names.intersection(naming)))


class ExpertBlock:
    def __init__(self, files: Files, path: str, members: Mapping[tuple[int | None, str], Layer]) -> None:
        self._files = files
        self.path = path
        self.layers = tuple(members.values())
        naming, numbers = _naming(members), sorted({number for number, _ in members if number is not None})
        # For each expert its layers, and its place within them.
        if numbers:
            self._experts = [([members[number, name] for name in naming], 0) for number in numbers]
        else:
            stacks = [members[None, name] for name in naming]
            self._experts = [(stacks, expert) for expert in range(stacks[-1].expert_count)]
        self.count = len(self._experts)
        self.first_layers = self._experts[0][0]
        down = self.first_layers[-1]
        self.hidden_size, self.intermediate_size = down.shape[-2:]
        inputs = (*down.shape[:-2], self.intermediate_size * 2 // (len(naming) - 1), self.hidden_size)
        for (_, name), layer in members.items():
            if layer.shape != (expected := down.shape if name == naming[-1] else inputs):
                raise layer.codes.error(f"expected a weight of {list(expected)}, got one of {list(layer.shape)}")

    @property
    def scheme(self) -> Scheme:
        """That of the first expert's gate."""
        return self.first_layers[0].scheme

    @property
    def stored_bytes(self) -> int:
        return sum(layer.stored_bytes for layer in self.layers)

    def __repr__(self) -> str:
        return f"ExpertBlock({self.path!r}, count={self.count}, scheme={self.scheme})"

    def is_uniform(self) -> bool:
        """Whether any of its experts, read apart from the others, come in the same form."""
        if len({tuple(layer.storage for layer in layers) for layers, _ in self._experts}) > 1:
            return False
        with self._files.reader() as reader:
            return not any(layer.is_reordered(reader, place) for layers, place in self._experts for layer in layers)

    def read(self, experts: Cut = None, inner: Cut = None) -> tuple[Weights, Weights]:
        """`[E, 2I, H]` with the gate first, and `[E, H, I]`. `inner` cuts I, as tensor parallelism does."""
        chosen, span = as_span(experts, self.count), as_span(inner, self.intermediate_size)
        try:
            gate_up, down = (self._stacked(chosen, span, is_down=is_down) for is_down in (False, True))
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(self.layers[0].codes.file, self.path, error) from error
        return gate_up, down if inner is None or self.layers[0].adds_bias(span) else down._replace(bias=None)

    def _stacked(self, chosen: Span, inner: Span, *, is_down: bool) -> Weights:
        experts = [(layers[-1:] if is_down else layers[:-1], place) for layers, place in self._experts]
        own = experts[chosen.start : chosen.stop]
        with self._files.reader() as reader:
            # An expert that calibration never reached has an idle index, and still needs the others' form.
            has_index = any(layer.is_reordered(reader, place) for layers, place in own for layer in layers)

            def matrix(expert: int) -> Weights:
                layers, place = experts[expert]
                if is_down:
                    return layers[0].read_matrix(reader, place, as_span(None, self.hidden_size), inner, has_index)
                return self._gate_up(reader, layers, place, inner, has_index)

            every_layer = {layer for layers, _ in experts for layer in layers}
            return with_input_scale(stack_as_read(matrix, chosen), reader, every_layer)

    def _gate_up(self, reader: Reader, layers: list[Layer], place: int, inner: Span, has_index: bool) -> Weights:
        hidden, size = as_span(None, self.hidden_size), self.intermediate_size
        if layers[0].alternates:
            pairs = layers[0].read_matrix(reader, place, Span(*(2 * count for count in inner)), hidden, has_index)
            return fuse([_every_other_row(pairs, first) for first in (0, 1)])
        up = inner if len(layers) == 2 else Span(inner.start + size, inner.stop + size, inner.size)
        parts = ((layers[0], inner), (layers[-1], up))
        return fuse([layer.read_matrix(reader, place, rows, hidden, has_index) for layer, rows in parts])


def _every_other_row(weights: Weights, first: int) -> Weights:
    q, rows = in_rows_of(weights.weight, 1), slice(first, None, 2)
    global_scale = None if q.global_scale is None else q.global_scale.expand(q.shape[0], 1)[rows]
    zeros = None if q.zeros is None else q.zeros[rows]
    weight = QTensor.from_codes(
        q.codes[rows], q.scales[rows], q.format, zeros, group_index=q.group_index, global_scale=global_scale
    )
    return weights._replace(weight=weight, bias=None if weights.bias is None else weights.bias[rows])
