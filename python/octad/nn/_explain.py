"""Which kernel a layer runs, and why."""

from octad._checks import INT64_MAX, check_int, check_type, refuse
from octad.nn._experts import Experts
from octad.nn._linear import Linear


def explain(layer: Linear | Experts, tokens: int = 16, *, top_k: int | None = None) -> str:
    """Names the kernel that `layer` runs for that many tokens, then after a colon its plan and the reason.

    `top_k` is how many experts each token chooses: by default 8, or all if the model has fewer.
    """
    if not isinstance(layer, Experts):
        check_type("explain", "layer", layer, Linear, "an octad.nn.Linear or an octad.nn.Experts")
    check_int("explain", "tokens", tokens, -INT64_MAX, INT64_MAX)
    if top_k is not None:
        check_int("explain", "top_k", top_k, -INT64_MAX, INT64_MAX)
    if isinstance(layer, Experts):
        return layer._explain(tokens, top_k)
    if top_k is not None:
        refuse("explain", "top_k", "none for a Linear", top_k)
    return layer._explain(tokens)
