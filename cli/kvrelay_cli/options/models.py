"""Splits a command's settings by model: those that all share, and then each one's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from kvrelay_cli.options.settings import Settings, with_own_options
from kvrelay_cli.options.table import OPTIONS, ROUTER
from kvrelay_core.errors import StartupError


def split_models(
    command: str, shared: Settings, named: Sequence[str], flagged: Sequence[Mapping[str, str]] = ()
) -> list[Settings]:
    """The arguments MODEL (`named`) choose among the entries of --models and of --for (`flagged`)."""
    listed: list[dict[str, str]] = shared.get("models", [])
    entries = list(listed)
    for flags in flagged:
        for option in (OPTIONS[name] for name in flags if name in OPTIONS):
            if command not in option.commands:
                raise StartupError(f"--{option.name} is only for: {', '.join(sorted(option.commands))}.")
        same = [entry for entry in listed if _is_same(entry["model"], flags["model"])]
        if len(same) > 1:
            same = [entry for entry in same if entry.get("model-version") == flags.get("model-version")]
        if len(same) == 1:
            same[0].update(flags)
        else:
            entries.append(dict(flags))
    if named := named or [*filter(None, [shared.get("model")])]:
        if stray := [each["model"] for each in flagged if not any(_is_same(each["model"], n) for n in named)]:
            raise StartupError(
                f"--for names {stray[0]}, but the models are {', '.join(named)}. Use one of those."
            )
        entries = [
            entry
            for name in named
            for entry in [each for each in entries if _is_same(each["model"], name)] or [{"model": name}]
        ]
    if command not in ROUTER and len(entries) > 1:
        entries = _workers_entry(entries, shared)
    rest = Settings({name: text for name, text in shared.texts.items() if name != "models"})
    models = [with_own_options(command, rest, entry) for entry in entries] or [rest]
    _check_names(models)
    return models


def _is_same(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _workers_entry(entries: list[dict[str, str]], shared: Settings) -> list[dict[str, str]]:
    if version := shared.get("model-version"):
        entries = [entry for entry in entries if entry.get("model-version") == version]
    if len(entries) != 1:
        raise StartupError(
            "A worker runs one model. Give it one MODEL, and if `models` has that twice, the --model-version "
            "of one entry. `kvrelay serve` and `kvrelay router` take several."
        )
    return entries


def _check_names(models: Sequence[Settings]) -> None:
    """Two models may share a name only as versions, which then share all their names."""
    for place, model in enumerate(models):
        for other in models[:place]:
            ours, theirs = _names(model), _names(other)
            if not (common := [name for name in ours if name in theirs]):
                if _label(model) == _label(other):
                    raise StartupError(
                        f"{_label(model)} is both one model's name and another's NAME@VERSION. Rename one."
                    )
                continue
            pair = f"{other.get('model')} and {model.get('model')} are both named {common[0]}"
            if model.get("model-version") == other.get("model-version"):
                raise StartupError(
                    f"{pair}. Name each by itself, as in `--for MODEL --served-model-name NAME`. To have "
                    "them share that name's traffic, give each a --model-version and a --traffic-weight."
                )
            if ours[0] != theirs[0] or set(ours) != set(theirs):
                raise StartupError(f"{pair}, so they are versions. Give both the same --served-model-name.")


def _label(model: Settings) -> str:
    return "@".join(filter(None, (_names(model)[0], model.get("model-version"))))


def _names(model: Settings) -> Sequence[str]:
    return model.get("served-model-name", [model.get("model")])
