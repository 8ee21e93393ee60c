"""Reads a YAML file of options as people save it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_core.errors import StartupError

_CURLY_QUOTES = ("\N{LEFT DOUBLE QUOTATION MARK}", "\N{LEFT SINGLE QUOTATION MARK}")


@dataclass(frozen=True, slots=True)
class ConfigEntry:
    key: str
    texts: list[str]  # the value as it would follow a flag, or each item of a list
    line: int
    is_nested: bool  # then its one text is JSON


def read_config_file(path: Path) -> list[ConfigEntry]:
    """The file's entries. Scalars stay text, since YAML would make a number of the key 0123."""
    import yaml  # most starts have no file

    class Loader(yaml.SafeLoader):
        pass

    # In hf-overrides, 1e6 is a number, as it is in JSON. PyYAML wants a dot and a sign.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), None)
    try:
        loader = Loader(_tidy(read_text(path, "options file")))
        root = loader.get_single_node()
        if root is None or root.tag.endswith(":null"):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must hold lines of `option: value`, with a space after the colon.")
        entries = []
        for key, value in root.value:
            line = key.start_mark.line + 1
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            if is_nested := not all(isinstance(item, yaml.ScalarNode) for item in items):
                texts = [json.dumps(loader.construct_object(value, deep=True), default=str)]
            else:
                texts = [_scalar_text(item, f"{path}, line {line},") for item in items]
            entries.append(
                ConfigEntry(key.value if isinstance(key.value, str) else "", texts, line, is_nested)
            )
        return entries
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, and its problem an alias or a tag. Each may hold a key.
        problem = re.sub(r""" (['"])[^<'"][^'"]+\1""", "", error.problem or "")
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(
            f"{path} is not valid YAML at line {line}: {problem}. "
            "Write `option: value`, indent evenly, and quote a value that holds punctuation."
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid YAML: {error}. Save it as plain UTF-8 text.") from None


def _scalar_text(node: Any, where: str) -> str:
    text = "" if node.tag.endswith(":null") else node.value.strip()
    if not node.style and text.startswith(_CURLY_QUOTES):
        raise StartupError(f"{where} has curly quotes. Use straight ones.")
    if not node.tag.startswith("tag:yaml.org,"):
        raise StartupError(f"{where} has a YAML tag. Quote a value that starts with !, or write ${{NAME}}.")
    return text


def _tidy(text: str) -> str:
    """Undoes what editors and web pages do to YAML: odd blanks around keys and values, and fences."""

    def plain(match: re.Match[str]) -> str:
        return match[0].replace("\N{NO-BREAK SPACE}", " ").expandtabs(4)

    text = re.sub(r"\r\n?", "\n", text)
    text = re.sub(r"""(?m)^ *[\t\xa0]*(- |["']?[\w-]+["']?\xa0*:[ \t\xa0]*)|[ \t\xa0]+(?=#|$)""", plain, text)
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
