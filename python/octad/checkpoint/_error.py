"""The one error that reading a checkpoint raises."""

_LONGEST_MESSAGE = 1000


class CheckpointError(ValueError):
    """A checkpoint that cannot be read right. The message is one line: the file, the tensor or key, and the fault."""

    def __init__(self, *parts: object) -> None:
        message = printable(": ".join(map(str, parts)))
        half = _LONGEST_MESSAGE // 2
        super().__init__(message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}")


class TensorError(CheckpointError):
    """A fault that `octad inspect` can list under the tensor's name, and then go on."""

    def __init__(self, file: object, name: str, problem: str) -> None:
        super().__init__(file, name, problem)
        self.file, self.name, self.problem = file, name, problem

    def __reduce__(self) -> tuple[type, tuple[object, str, str]]:
        return type(self), (self.file, self.name, self.problem)


class MissingError(TensorError):
    pass


class ShapeError(TensorError):
    pass


def printable(text: str) -> str:
    """Spells out line ends and escape codes, since names come from other people's files."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
