"""The one switch that all products read."""

from octad._checks import check_type

batch_invariant = False


def set_batch_invariant(enabled: bool) -> None:
    """Makes each row's bits independent of the other rows and of their number, in every thread from now on."""
    check_type("set_batch_invariant", "enabled", enabled, bool, "True or False")
    global batch_invariant
    batch_invariant = enabled
