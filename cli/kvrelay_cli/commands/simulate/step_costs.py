"""How long a step takes, from a curve that is fitted to measured steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, product
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from kvrelay_core.errors import StartupError
from kvrelay_rpc.user_files import read_text
from kvrelay_worker.roles.step_times import attended_pairs

BUILT_IN = Path(__file__).with_name("qwen3_8b_h200.md")

_KNEES = (0, 32, 64, 96, 128, 160, 192, 256, 384, 512)
_MIN_ROWS = 6
_COLUMNS = ("Decoding", "Context", "Prompt tokens", "After", "Step ms")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=10**9)]
_Row = tuple[_Count, _Count, _Count, _Count, Annotated[float, msgspec.Meta(gt=0, lt=1e9)]]


@dataclass(frozen=True, slots=True)
class StepCosts:
    knee_tokens: int  # up to this many, a step is bound by reading the weights
    base_s: float
    s_per_token: float  # past the knee
    s_per_row: float  # that decodes
    s_per_context_token: float  # of the decoding rows
    s_per_pair: float  # of a prompt token and one that it attends to
    worst_error: float  # of the fit, as a share of a measured step

    def seconds(self, num_rows: int, context_tokens: int, prompt_tokens: int, num_pairs: float) -> float:
        return (
            self.base_s
            + self.s_per_token * max(0, num_rows + prompt_tokens - self.knee_tokens)
            + self.s_per_row * num_rows
            + self.s_per_context_token * context_tokens
            + self.s_per_pair * num_pairs
        )


def read_step_costs(path: Path) -> StepCosts:
    """From the table that benchmarks/step_time.py prints."""
    rows = np.array(list(_read_rows(path))).reshape(-1, len(_COLUMNS))
    if len(rows) < _MIN_ROWS or not rows[:, 0].any() or not rows[:, 2].any():
        raise StartupError(
            f"{path} needs at least {_MIN_ROWS} rows of | decoding | context | prompt tokens | after | ms |, "
            "with both decoding and prompt steps. `python benchmarks/step_time.py MODEL` prints such a table."
        )
    # Noise could make a term negative, and so a large step free. Leaving that term out is the remedy.
    fits = (
        _fit(rows, knee, (True, True, *kept)) for knee in _KNEES for kept in product((True, False), repeat=3)
    )
    if best := min(filter(None, fits), key=lambda costs: costs.worst_error, default=None):
        return best
    raise StartupError(f"The steps in {path} do not take longer with more tokens. Measure them again.")


def _read_rows(path: Path) -> Iterator[tuple[float, ...]]:
    """The rows of the file's Markdown tables. Prose around them is skipped, but never a row."""
    for number, line in enumerate(read_text(path, "step costs").splitlines(), 1):
        cells = [cell.strip() for cell in line.strip().removeprefix("|").split("|")][: len(_COLUMNS)]
        is_in_table = line.lstrip().startswith("|") or len(cells) == len(_COLUMNS)
        if not is_in_table or not "".join(cells).strip("-:") or _is_header(cells):
            continue
        try:
            yield msgspec.convert(cells, _Row, strict=False)
        except msgspec.ValidationError:
            raise StartupError(
                f"Line {number} of {path} is {line.strip()[:100]!r}, which is not a step. The columns must "
                f"begin | {' | '.join(_COLUMNS)} |, with four whole numbers and then a time such as 3.81."
            ) from None


def _is_header(cells: list[str]) -> bool:
    """Whether they name the columns in order, so that `ms` and `Step ms` both pass."""
    words = ("decod", "context", "prompt", "after", "ms")
    return len(cells) == len(words) and all(w in cell.lower() for w, cell in zip(words, cells, strict=True))


def _fit(rows: np.ndarray, knee: int, kept: tuple[bool, ...]) -> StepCosts | None:
    decoding, context, prompt, after, step_ms = rows.T
    past_knee = np.maximum(0, decoding + prompt - knee)
    terms = (np.ones(len(rows)), past_knee, decoding, decoding * context, attended_pairs(prompt, after))
    shares = np.stack(list(compress(terms, kept)), axis=1) / (step_ms[:, None] / 1e3)
    solution = np.linalg.lstsq(shares, np.ones(len(rows)))[0]
    if (solution <= 0).any():
        return None
    weights = iter(solution.tolist())
    base_s, s_per_token, s_per_row, s_per_context, s_per_pair = (
        next(weights) if each else 0.0 for each in kept
    )
    error = float(np.abs(shares @ solution - 1).max())
    return StepCosts(knee, base_s, s_per_token, s_per_row, s_per_context, s_per_pair, error)
