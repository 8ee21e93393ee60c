"""Flags that parse their values, for the commands that are not in the table of options."""

from collections.abc import Callable
from typing import Any

import typer

from kvrelay_cli.options import values


def parsed_flag(parse: Callable[[str], Any], metavar: str, help: str, *names: str) -> Any:
    def convert(text: object) -> Any:
        try:
            return parse(str(text))
        except ValueError as error:
            raise typer.BadParameter(f"it must be {error}") from None

    return typer.Option(*names, parser=convert, metavar=metavar, help=help)


def count_flag(help: str) -> Any:
    return parsed_flag(values.count, "COUNT", help)


def positive_flag(metavar: str, help: str) -> Any:
    return parsed_flag(values.positive_number, metavar, help)
