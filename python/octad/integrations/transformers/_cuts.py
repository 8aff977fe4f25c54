"""Which rows, columns and experts of a model's modules belong to a rank."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octad._model_experts import is_experts, obstacle
from octad.checkpoint._joining import Weights
from octad.checkpoint._padding import padded, padded_tensor
from octad.checkpoint._sharding import Shard, Span, as_span
from octad.integrations.transformers._layers import matrix_shape

# The largest usual block: shares of an MLP that are multiples of it cut neither a weight's groups nor an input's.
INNER_MULTIPLE = 128
# Zero rows behind a share of the vocabulary, at which the other ranks' tokens are looked up.
SPARE_ROWS = 8


class Cut(NamedTuple):
    """A rank's share of a matrix that has `shape` as a whole."""

    shape: tuple[int, int]
    rows: Span | None = None
    cols: Span | None = None

    @property
    def is_share(self) -> bool:
        return self.rows is not None or self.cols is not None

    @property
    def has_bias(self) -> bool:
        """Results along K are summed over the ranks, so only one may add it."""
        return self.cols is None or self.cols.start == 0

    def of_rows(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else share_of(tensor, 0, self.rows)

    def of_columns(self, tensor: Tensor) -> Tensor:
        return tensor if self.cols is None else share_of(tensor, 1, self.cols)

    def of_weights(self, weights: Weights) -> Weights:
        if not self.is_share:
            return weights
        rows, cols = map(as_span, (self.rows, self.cols), self.shape)
        weight = weights.weight.narrow(0, rows.start, len(rows.indices)).narrow(1, cols.start, len(cols.indices))
        bias = self.of_rows(weights.bias) if weights.bias is not None and self.has_bias else None
        return weights._replace(weight=padded(weight, rows.size, cols.size), bias=bias)


def share_of(tensor: Tensor, dim: int, span: Span) -> Tensor:
    """A view, unless it has padding."""
    span = as_span(span, tensor.shape[dim])
    shape = [*tensor.shape[:dim], span.size, *tensor.shape[dim + 1 :]]
    return padded_tensor(tensor.detach().narrow(dim, span.start, span.stop - span.start), shape)


def cut_of(layer: torch.nn.Module) -> Cut:
    return vars(layer).get("_octad_cut") or Cut(matrix_shape(layer) or (0, 0))


class Plan:
    """What it does not name stays whole on every rank, which is right for any module."""

    def __init__(self, model: Any, shard: Shard) -> None:
        self.shard = shard
        self.layers: dict[str, Cut] = {}
        # The query heads and the number of them to a KV head.
        self.attention: dict[str, tuple[Span, int]] = {}
        self.experts: list[str] = []
        self.embedding: str | None = None
        self.head: str | None = None
        self._modules: dict[str, Any] = dict(model.named_modules())
        self._add_attention(model)
        for path, module in self._modules.items():
            if is_experts(module) and obstacle(module) is None:
                self.experts.append(path)
            else:
                self._add_mlp(path, module)
        if self.layers or self.experts:
            self._add_vocabulary(model)

    def _add(self, path: str, **spans: Span) -> None:
        module = self._modules[path]
        self.layers[path] = Cut(matrix_shape(module) or tuple(module.weight.shape), **spans)

    def _add_mlp(self, path: str, module: Any) -> None:
        """Any other parameter, such as a norm's, would mix the inner channels, and so does Gemma 3n's sparsity."""
        owners = {name.partition(".")[0] for name, _ in module.named_parameters()} if module._modules else set()
        shapes = [matrix_shape(module._modules.get(name)) for name in ("gate_proj", "up_proj", "down_proj")]
        if len(owners) != 3 or None in shapes or getattr(module, "activation_sparsity", False):
            return
        inner = self.shard.split(module.down_proj.in_features, INNER_MULTIPLE)
        self._add(f"{path}.gate_proj", rows=inner)
        self._add(f"{path}.up_proj", rows=inner)
        self._add(f"{path}.down_proj", cols=inner)

    def _add_attention(self, model: Any) -> None:
        """All of one class or none, since some layers take their keys from others."""
        styles = model.tp_plan or {}
        kinds: dict[type, dict[str, Any]] = {}
        for path, module in self._modules.items():
            # transformers' own plan tells that the module's code takes the number of heads from its tensors.
            style = styles.get(re.sub(r"\.\d+\.", ".*.", f"{path}.o_proj"))
            if "o_proj" in module._modules and (style == "rowwise" or model.config.model_type == "gpt_oss"):
                kinds.setdefault(type(module), {})[path] = module
        for modules in kinds.values():
            sizes = {path: _head_sizes(module) for path, module in modules.items()}
            if all(sizes.values()):
                for path, module in modules.items():
                    self._add_heads(path, module, sizes[path])

    def _add_heads(self, path: str, module: Any, sizes: dict[str, int]) -> None:
        heads = module.o_proj.in_features // sizes["o_proj"]
        queries, keys = self.shard.heads(heads, heads // module.num_key_value_groups, 1)
        for name, size in sizes.items():
            span = Span(*(count * size for count in (keys if name in ("k_proj", "v_proj") else queries)))
            self._add(f"{path}.{name}", **{"cols" if name == "o_proj" else "rows": span})
        self.attention[path] = (queries, queries.size // keys.size)

    def _add_vocabulary(self, model: Any) -> None:
        names = {module: path for path, module in self._modules.items()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        shape = matrix_shape(head)
        if isinstance(embedding, torch.nn.Embedding) and shape is not None and shape[0] == embedding.num_embeddings:
            start, stop, size = self.shard.vocabulary(shape[0])[0]
            self.embedding, self.head = names[embedding], names[head]
            for path in (self.embedding, self.head):
                self._add(path, rows=Span(start, stop, size + SPARE_ROWS))


def _head_sizes(attention: Any) -> dict[str, int]:
    """The rows or columns that a head has in each projection. Empty if the heads are not independent."""
    if hasattr(attention, "kv_b_proj"):
        query = "q_proj" if getattr(attention, "q_b_proj", None) is None else "q_b_proj"
        values = attention.v_head_dim
        sizes = {query: attention.qk_head_dim, "kv_b_proj": attention.qk_nope_head_dim + values, "o_proj": values}
        is_known = attention.num_key_value_groups == 1 and all(map(_is_latent_part, _other_parts(attention, sizes)))
    else:
        size = getattr(attention, "head_dim", 0)
        sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), size)
        shapes = [matrix_shape(attention._modules.get(name)) or (0, 0) for name in sizes]
        group = getattr(attention, "num_key_value_groups", 0)
        is_known = shapes[0][0] == shapes[1][0] * group == shapes[2][0] * group == shapes[3][1] != 0 and all(
            name == "sinks" or ("norm" in name and parameter.shape == (size,))
            for name, parameter in _other_parts(attention, sizes)
        )
    return sizes if is_known else {}


def _is_latent_part(part: tuple[str, Tensor]) -> bool:
    """Of DeepSeek's attention, and the same for all heads."""
    return part[0].startswith(("q_a_", "kv_a_"))


def _other_parts(module: Any, projections: dict[str, int]) -> Iterator[tuple[str, Tensor]]:
    return (part for part in module.named_parameters() if part[0].partition(".")[0] not in projections)
