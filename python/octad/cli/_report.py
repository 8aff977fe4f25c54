"""How commands print what they found."""

import json
from collections.abc import Mapping
from typing import Annotated, TextIO

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]


def print_json(report: Mapping[str, object]) -> None:
    print(json.dumps(report, indent=2))


def print_rows(rows: dict[str, str], stream: TextIO) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for label, value in rows.items():
        table.add_row(Text(label), Text(value))  # `Text`, since rich reads a plain string as markup.
    Console(file=stream).print(table)
