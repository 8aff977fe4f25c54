"""The `octad` command. It has a file per subcommand."""

import json
import sys

from octad._extras import require_models_extra


def main(arguments: list[str] | None = None) -> int:
    """Runs a command and gives its exit status. A failure is one line on stderr."""
    try:
        require_models_extra("the octad command", "typer", "rich")
        from octad.cli._app import app

        arguments = sys.argv[1:] if arguments is None else arguments
        return int(app(arguments or ["--help"], prog_name="octad", standalone_mode=False) or 0)
    except Exception as error:  # transformers, the Hub client, safetensors and typer each have their own kinds.
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        if isinstance(error.__context__, json.JSONDecodeError) and str(error.__context__) not in message:
            message += f" {error.__context__}"
        print("octad:", " ".join(message.split()) or type(error).__name__, file=sys.stderr)
        return int(getattr(error, "exit_code", 1))
