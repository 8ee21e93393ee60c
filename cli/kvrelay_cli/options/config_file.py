"""Reads a YAML file of options as people save it."""

import codecs
import json
import re
from dataclasses import dataclass
from pathlib import Path

from kvrelay_core.errors import StartupError

_CURLY_QUOTES = ("\N{LEFT DOUBLE QUOTATION MARK}", "\N{LEFT SINGLE QUOTATION MARK}")


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    text: str  # the value as it would follow a flag; empty if there is none
    line: int
    is_list: bool


def read_config_file(path: Path) -> list[Entry]:
    """Scalars keep their text, since YAML would make a number of the revision 1e10 or the key 0123."""
    import yaml  # most starts have no file

    class Loader(yaml.SafeLoader):
        pass

    # In hf-overrides, 1e6 is a number, as it is in JSON. PyYAML wants a dot and a sign.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), None)
    try:
        loader = Loader(_tidy(_read_text(path)))
        root = loader.get_single_node()
        if root is None or root.tag.endswith(":null"):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must hold lines of `option: value`, with a space after the colon.")
        entries = []
        for key, value in root.value:
            line = key.start_mark.line + 1
            is_list = isinstance(value, yaml.SequenceNode)
            if value.tag.endswith(":null"):
                text = ""
            elif isinstance(value, yaml.ScalarNode):
                text = value.value.strip()
                if not value.style and text.startswith(_CURLY_QUOTES):
                    raise StartupError(f"{path}, line {line}, has curly quotes. Use straight ones.")
            elif is_list and all(isinstance(item, yaml.ScalarNode) for item in value.value):
                text = ",".join(item.value for item in value.value)
            else:
                text = json.dumps(loader.construct_object(value, deep=True), default=str)
            entries.append(Entry(str(key.value), text, line, is_list))
        return entries
    except yaml.MarkedYAMLError as error:
        # Not the error's own text, which quotes the line: that may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(
            f"{path} is not valid YAML at line {line}: {error.problem}. "
            "Write `option: value`, indent evenly, and quote a value that holds punctuation."
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid YAML: {error}. Save it as plain UTF-8 text.") from None


def _tidy(text: str) -> str:
    """Undoes what editors and web pages do to YAML: odd blanks around keys and values, and fences."""

    def plain(match: re.Match[str]) -> str:
        return match[0].replace("\N{NO-BREAK SPACE}", " ").expandtabs(4)

    text = re.sub(r"\r\n?", "\n", text)
    text = re.sub(r"""(?m)^ *[\t\xa0]*(- |["']?[\w-]+["']?\xa0*:[ \t\xa0]*)|[ \t\xa0]+(?=#|$)""", plain, text)
    return re.sub(r"(?m)^```\w*", "", text)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read the options file {path}: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")
