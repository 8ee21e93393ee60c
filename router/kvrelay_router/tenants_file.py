"""Reads --tenants, and again whenever it changes.

An error names a line and quotes nothing, because after a slip any word of the file may be a key.
"""

import asyncio
import difflib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from kvrelay_core.errors import StartupError
from kvrelay_router import metrics
from kvrelay_router.tenants import DEFAULT_NAME, NAMED_SCOPE, Tenant, TenantRegistry, key_digest
from kvrelay_rpc.user_files import PLACEHOLDER, read_text, scalar_text, tidy_yaml, yaml_errors

logger = logging.getLogger(__name__)

_POLL_S = 0.25
_SHAPE = "Write `tenants:`, and under it `- name: NAME` and `keys: [KEY]` for each."
_NAME = r"\w[\w.@-]{0,63}", str, "one word of up to 64 letters, digits and `._@-`"
_LIMIT = r"[1-9]\d{0,14}", int, "a whole number from 1 up, in digits alone. For no limit, leave it out"
# Each field's pattern, its type, and the pattern in words.
_SCALARS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "name": _NAME,
    "weight": (r"(?=.*[1-9])\d{1,6}(\.\d{1,6})?", float, "a number above 0, such as 2 or 0.5"),
    "requests_per_minute": _LIMIT,
    "tokens_per_minute": _LIMIT,
    "max_concurrent_requests": _LIMIT,
    "most_urgent_priority": (r"[-+]?\d{1,18}", int, "a whole number. Lower is more urgent"),
    "cache_group": _NAME,
}


class TenantsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.problem: str | None = None  # with its latest contents, which are then not in force
        self._text: str | None = self._read()
        self.tenants = parse_tenants(self._text, path)
        metrics.TENANTS_FILE_BROKEN.set_function(lambda: self.problem is not None)

    async def follow(self, registry: TenantRegistry) -> None:
        """Compares contents, since a Secret's volume and an editor each replace a file in their own way."""
        last_seen = self._text
        while True:
            await asyncio.sleep(_POLL_S)
            seen = await asyncio.to_thread(self._read_or_none)
            # Only what two looks agree on, so that half a save locks nobody out.
            if seen == last_seen and seen != self._text:
                self._text = seen
                await self._apply(registry)
            last_seen = seen

    async def _apply(self, registry: TenantRegistry) -> None:
        try:
            self.tenants = await asyncio.to_thread(self._parse)
        except StartupError as error:
            self.problem = f"{error} The earlier tenants stay in force."
            logger.error("%s", self.problem)
        else:
            self.problem = None
            registry.update(self.tenants)
            logger.info("Reread %s: %d tenants, %d keys.", self._path, len(registry.all), len(self.tenants))

    def _parse(self) -> dict[str, Tenant]:
        # An unreadable file is read again, to learn why.
        return parse_tenants(self._read() if self._text is None else self._text, self._path)

    def _read(self) -> str:
        return read_text(self._path, "tenants file")

    def _read_or_none(self) -> str | None:
        try:
            return self._read()
        except StartupError:
            return None


def parse_tenants(text: str, path: Path) -> dict[str, Tenant]:
    """The tenants, by the digests of their keys."""
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):  # PyYAML would name no line
        line = text.count("\n", 0, control.start()) + 1
        raise StartupError(f"{path}, line {line}, has a control character. Save it as plain UTF-8 text.")
    with yaml_errors(path, "field"):
        loader = yaml.SafeLoader(tidy_yaml(text))
        if (root := loader.get_single_node()) is None:
            raise StartupError(f"{path} is empty. {_SHAPE}")
        return _Parser(path, loader).tenants(root)


class _Parser:
    def __init__(self, path: Path, loader: yaml.SafeLoader) -> None:
        self._path = path
        self._loader = loader
        self._names: dict[str, yaml.Node] = {}
        self._keys: dict[str, yaml.Node] = {}

    def tenants(self, root: yaml.Node) -> dict[str, Tenant]:
        entries = self._fields(root, ["tenants"]).get("tenants", root)
        if not isinstance(entries, yaml.SequenceNode):
            raise self._error(entries, f"is not a list of tenants. {_SHAPE}")
        tenants: dict[str, Tenant] = {}
        for entry in entries.value:
            fields = self._fields(entry, [*_SCALARS, "keys"])
            if missing := [name for name in ("name", "keys") if name not in fields]:
                raise self._error(entry, f"begins a tenant that has no `{missing[0]}`. Add it.")
            digests = self._key_digests(fields.pop("keys"))
            tenants |= dict.fromkeys(digests, self._tenant(fields))
        for name, node in self._names.items():
            if name in self._keys:
                raise self._error(node, "has a name that is also a key. Names are logged, so choose another.")
        return tenants

    def _tenant(self, fields: dict[str, yaml.Node]) -> Tenant:
        values = {}
        for field, node in fields.items():
            pattern, kind, wanted = _SCALARS[field]
            if not re.fullmatch(pattern, text := self._text(node)):
                raise self._error(node, f"has a `{field}` that must be {wanted}.")
            values[field] = kind(text)
        name, group = values["name"], values.pop("cache_group", None)
        self._claim(self._names, name, fields["name"], "name")
        own_scope = "" if name == DEFAULT_NAME else f"{NAMED_SCOPE}tenant/{name}"
        scope = own_scope if group is None else f"{NAMED_SCOPE}group/{group}"
        return Tenant(id=own_scope, cache_scope=scope, **values)

    def _key_digests(self, keys: yaml.Node) -> list[str]:
        digests = []
        for node in keys.value if isinstance(keys, yaml.SequenceNode) else [keys]:
            key = self._text(node)
            if PLACEHOLDER.search(key):
                raise self._error(node, "has a placeholder, which is not expanded. Write the key itself.")
            if not re.fullmatch(r"[!-~]+", key) or (node is keys and "," in key):
                raise self._error(
                    node,
                    "must hold a key of ASCII characters without spaces, in quotes if it has punctuation. "
                    "Write several as `keys: [KEY, KEY]`.",
                )
            self._claim(self._keys, key, node, "key")
            digests.append(key_digest(key))
        return digests

    def _fields(self, node: yaml.Node, known: list[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"must hold `field: value`, with a space after the colon. {_SHAPE}")
        own: dict[str, yaml.Node] = {}
        for name, _ in node.value:
            self._claim(own, self._field_name(name), name, "field")
        self._loader.flatten_mapping(node)  # `<<: *anchor`
        for name, _ in node.value:
            if (field := self._field_name(name)) not in known:
                close = difflib.get_close_matches(field, known, n=1)
                remedy = f"Did you mean `{close[0]}`?" if close else f"Use {', '.join(known)}."
                raise self._error(name, f"has a field that does not belong there. {remedy}")
        return {self._field_name(name): value for name, value in node.value}

    def _field_name(self, node: yaml.Node) -> str:
        return self._text(node).lower().replace("-", "_")

    def _text(self, node: yaml.Node) -> str:
        return scalar_text(node, self._place(node)) if isinstance(node, yaml.ScalarNode) else ""

    def _claim(self, taken: dict[str, yaml.Node], text: str, node: yaml.Node, what: str) -> None:
        if text in taken:
            raise self._error(
                node, f"repeats the {what} of line {taken[text].start_mark.line + 1}. Keep one."
            )
        taken[text] = node

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1},"

    def _error(self, node: yaml.Node, problem: str) -> StartupError:
        return StartupError(f"{self._place(node)} {problem}")
