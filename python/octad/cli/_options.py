"""What several commands take or set up alike."""

import sys
from typing import Annotated

import typer

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or an id on the Hugging Face Hub.")]
DeviceOption = Annotated[
    str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. [default: the GPU if there is one]")
]
RemoteCodeOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own code if transformers lacks its model.")
]


def quiet_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
