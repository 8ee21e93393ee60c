"""One command's options, merged from its flags, KVRELAY_ variables and YAML file, in that order of rank."""

import dataclasses
import difflib
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from kvrelay_cli.options import values
from kvrelay_cli.options.config_file import read_config_file
from kvrelay_cli.options.foreign_flags import REFUSALS, refuse_unless_harmless
from kvrelay_cli.options.table import OPTIONS
from kvrelay_core.errors import StartupError

logger = logging.getLogger(__name__)

VARIABLE_PREFIX = "KVRELAY_"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
_CONFIG_VARIABLE = "KVRELAY_CONFIG"
_REFERENCE = re.compile(r"\$\{(\w+)\}")
# Kubernetes describes each Service to every pod in variables, so one named kvrelay sets KVRELAY_PORT.
_SERVICE_LINK_NAME = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://.*")
_NAMES = {alias: option.name for option in OPTIONS.values() for alias in (option.name, *option.aliases)}

Config = TypeVar("Config")


@dataclass(frozen=True, slots=True)
class Settings:
    """Only what was given, by option name. The defaults are those of kvrelay_core.config."""

    texts: Mapping[str, str]  # each is known to parse

    def get(self, name: str, default: Any = None) -> Any:
        return OPTIONS[name].parse(self.texts[name]) if name in self.texts else default

    def replace(self, changes: Mapping[str, object]) -> "Settings":
        return Settings({**self.texts, **{name: str(value) for name, value in changes.items()}})

    def build(self, config_class: type[Config], **fixed: Any) -> Config:
        """The dataclass, with every field that an option sets. `fixed` overrides them."""
        given = {OPTIONS[name].field or OPTIONS[name].identifier: self.get(name) for name in self.texts}
        fields = [field.name for field in dataclasses.fields(config_class)]  # type: ignore[arg-type]
        return config_class(**{name: given[name] for name in fields if name in given} | fixed)


def read_settings(
    command: str, flags: Mapping[str, str], environment: Mapping[str, str], config_path: str | None = None
) -> Settings:
    """Merges and checks a command's options. The file and variables may also hold other commands'."""
    config_path = config_path or environment.get(_CONFIG_VARIABLE)
    vllm_key = environment.get(VLLM_KEY_VARIABLE, "").strip()
    entries = [
        *(
            [("api-key", vllm_key, VLLM_KEY_VARIABLE)] if vllm_key else ()
        ),  # as in vLLM, the file overrides it
        *(_from_file(config_path, command, environment) if config_path else ()),
        *_from_environment(environment),
        *((name, text, f"--{name}") for name, text in flags.items()),
    ]
    winners = {name: (text, where) for name, text, where in entries if command in OPTIONS[name].commands}
    for name, (text, where) in winners.items():
        try:
            OPTIONS[name].parse(text)
        except ValueError as error:
            found = "" if OPTIONS[name].secret else f" is {text!r}, but it"
            raise StartupError(f"{where}{found} must be {error}.") from None
    if command in OPTIONS["api-key"].commands and "api-key" not in winners:
        _refuse_misspelt_key(environment)
    if "disk-cache-size" in winners and "disk-cache" not in winners:
        raise StartupError(f"{winners['disk-cache-size'][1]} needs a folder. Add --disk-cache DIR.")
    return Settings({name: text for name, (text, _) in winners.items()})


def _refuse_misspelt_key(environment: Mapping[str, str]) -> None:
    """Refuses a near miss of the key's variable, which would leave the server open."""
    for variable, text in environment.items():
        if text.strip() and re.fullmatch(r"(KVRELAY|VLLM)_API_?KEY(S|_FILE)?", variable.upper()):
            raise StartupError(
                f"{variable} is not read, so the server would have no key. Set KVRELAY_API_KEY."
            )


def _from_file(path: str, command: str, environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    seen: dict[str, int] = {}
    for entry in read_config_file(values.path(path)):
        # After a slip such as `api-key=K: `, the rest of the name would be a value.
        where = f"{re.split(r'[ =:]', entry.key.strip())[0]} in {path}, line {entry.line},"
        name, text = entry.key.strip().lower().replace("_", "-").removeprefix("--"), ",".join(entry.texts)
        if name.startswith("no-") and name[3:] in OPTIONS and OPTIONS[name[3:]].is_switch:
            name = name[3:]
            text = _negated(text)
        if name in _NAMES:
            name = _NAMES[name]
            if name in seen:
                raise StartupError(f"{where} repeats line {seen[name]}. Keep one of them.")
            seen[name] = entry.line
            option = OPTIONS[name]
            if len(entry.texts) > 1 and not option.repeatable:
                raise StartupError(f"{where} is a list, but it takes one value.")
            if entry.is_nested and option.secret:
                raise StartupError(f"{where} holds more than text. Put the value in quotes.")
            if option.repeatable:
                text = option.separator.join(entry.texts)
            if command in option.commands and name != "chat-template":  # whose text is the model's
                text = _expanded(text, environment, where)
            if text:
                yield name, text, where
            elif option.secret or option.is_switch:
                # A key that begins with # is a comment to YAML, and would leave the server open.
                raise StartupError(f"{where} has no value. Give one, quoted if need be, or delete the line.")
        elif name in REFUSALS:
            refuse_unless_harmless(name, text, where)
        else:
            raise StartupError(f"{where} is not an option. {_suggestion(name)}")


def _expanded(text: str, environment: Mapping[str, str], where: str) -> str:
    def value_of(reference: re.Match[str]) -> str:
        if value := environment.get(reference[1], "").strip():
            return value
        raise StartupError(f"{where} refers to the variable {reference[1]}, which is unset or empty. Set it.")

    return _REFERENCE.sub(value_of, text)


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    for variable, text in environment.items():
        text = text.strip()  # a secret that came from a file often ends in a newline
        if not variable.startswith(VARIABLE_PREFIX) or variable == _CONFIG_VARIABLE or not text:
            continue
        if _SERVICE_LINK_NAME.fullmatch(variable) or _SERVICE_LINK_VALUE.fullmatch(text):
            continue
        name = variable.removeprefix(VARIABLE_PREFIX).lower().replace("_", "-")
        if name in _NAMES:
            yield _NAMES[name], text, variable
        elif name in REFUSALS:
            refuse_unless_harmless(name, text, variable)
        else:
            # Not an error, because other programs share the environment.
            logger.warning("%s is not an option, and has no effect. %s", variable, _suggestion(name))


def _negated(text: str) -> str:
    try:
        return str(not values.boolean(text))
    except ValueError:
        return text  # reported with the other bad values


def _suggestion(name: str) -> str:
    matches = difflib.get_close_matches(name, OPTIONS, n=1)
    return f"Did you mean {matches[0]}?" if matches else "`kvrelay serve --help` lists them."
