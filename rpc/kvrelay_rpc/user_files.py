"""Reads text and YAML files as people save them. The files may hold keys, so no error quotes one."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvrelay_core.errors import StartupError

# What stands for a secret in a template that nobody has filled in.
PLACEHOLDER = re.compile(r"\$\{.*\}|\{\{.*\}\}|^(\$[A-Z_][A-Z\d_]*|\$\(.*\)|%\w+%|<[\w -]+>)$")
_CURLY_QUOTES = ("\N{LEFT DOUBLE QUOTATION MARK}", "\N{LEFT SINGLE QUOTATION MARK}")


@contextlib.contextmanager
def yaml_errors(path: Path, entry: str) -> Iterator[None]:
    """Turns PyYAML's errors into ours. `entry` is what the file's users call the word before a colon."""
    import yaml  # most starts have no file

    try:
        yield
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, and its problem an alias or a tag. Each may hold a key.
        problem = re.sub(r""" (['"])[^<'"][^'"]+\1""", "", error.problem or "")
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(
            f"{path} is not valid YAML at line {line}: {problem}. "
            f"Write `{entry}: value`, indent evenly with spaces, and quote a value that holds punctuation."
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid YAML: {error}. Save it as plain UTF-8 text.") from None


def scalar_text(node: Any, where: str) -> str:
    text = "" if node.tag.endswith(":null") else node.value.strip()
    if not node.style and text.startswith(_CURLY_QUOTES):
        raise StartupError(f"{where} has curly quotes. Use straight ones.")
    if not node.tag.startswith("tag:yaml.org,"):
        raise StartupError(f"{where} has a YAML tag. Quote a value that starts with !.")
    return text


def tidy_yaml(text: str) -> str:
    """Undoes what editors and web pages do to YAML: odd blanks around keys and values, and fences."""

    def plain(match: re.Match[str]) -> str:
        return match[0].replace("\N{NO-BREAK SPACE}", " ").expandtabs(4)

    text = re.sub(r"\r\n?", "\n", text)
    text = re.sub(
        r"""(?m)^ *[\t\xa0]*((- )?["']?[\w./@-]+["']?\xa0*:[ \t\xa0]*|- )|[ \t\xa0]+(?=#|$)""", plain, text
    )
    return re.sub(r"(?m)^```\w*", "", text)


def read_text(path: Path, what: str) -> str:
    """A file that a user has saved, as UTF-8 or, as PowerShell writes it, UTF-16."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"Cannot read the {what} {path}. Save it as plain UTF-8 text.") from None
