"""Makes the ranks agree, at start-up, on what each has measured or chosen for itself."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.layout import MAIN_TABLE, RECURRENT_STATE, CacheKind, CacheLayout, pool_of
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.limits import EngineLimits


def require_same_hardware(rank_info: RankInfo, hardware: EngineHardware, limits: EngineLimits) -> None:
    """Refuse ranks whose devices, number types or limits differ.

    Limits follow from the card, and ranks that sample apart must compute the same bits.
    """
    facts = {"the device": hardware.name, "--dtype": hardware.dtype_name, **asdict(limits)}
    _require_same(rank_info, "hardware", facts, "Give every rank the same kind of device.")


def require_same_weights(rank_info: RankInfo, digest: str) -> None:
    _require_same(
        rank_info, "weights", {"the weights' digest": digest}, "Give every node the same checkpoint."
    )


def agree_on_rows(rank_info: RankInfo, own: EngineLimits) -> EngineLimits:
    """The most sequences that every rank can hold.

    A stage's recurrent layers may leave it room for fewer sequences.
    """
    return own.with_rows(min(rank_info.gather("rows", own.max_num_seqs, int)))


def union(rank_info: RankInfo, topic: str, own: Iterable[int]) -> list[int]:
    """What any rank lists, in order."""
    return sorted({value for values in rank_info.gather(topic, list(own), list[int]) for value in values})


def agree_on_layout(rank_info: RankInfo, own: CacheLayout) -> CacheLayout:
    """This rank's layout, with the page counts that all ranks can hold.

    A page id means the same on every rank, so the one with the least room decides.
    """

    def least(topic: str, kind: CacheKind) -> int:
        count = len(own.ids_of(kind))
        has_any = any(pool_of(group.kind) == kind for group in own.groups)
        offers = rank_info.gather(topic, [count] if has_any else [], list[int])
        return min((count for offer in offers for count in offer), default=count)

    return replace(
        own,
        num_pages=least("pages", MAIN_TABLE),
        num_snapshots=least("snapshots", RECURRENT_STATE),
    )


def total_page_bytes(rank_info: RankInfo, layout: CacheLayout) -> int:
    return sum(rank_info.gather("page bytes", layout.page_bytes, int))


def _require_same(rank_info: RankInfo, topic: str, facts: Mapping[str, object], remedy: str) -> None:
    first, *others = rank_info.gather(
        topic, {name: str(value) for name, value in facts.items()}, dict[str, str]
    )
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs[name] != value:
                raise StartupError(
                    f"Rank 0 has {value} for {name}, but rank {rank} has {theirs[name]}. {remedy}"
                )
