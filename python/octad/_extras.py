"""The packages that only whole models and the command line need."""

from importlib.util import find_spec


def require_models_extra(user: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ImportError(f"{user} needs {' and '.join(missing)}: pip install 'octad[models]'")
