"""How long a step takes, from a curve that is fitted to measured steps."""

from dataclasses import dataclass
from itertools import compress, product
from pathlib import Path

import numpy as np

from kvrelay_core.errors import StartupError

BUILT_IN = Path(__file__).with_name("qwen3_8b_h200.md")

_KNEES = (0, 32, 64, 96, 128, 160, 192, 256, 384, 512)
_MIN_ROWS = 6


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


def attended_pairs(num_tokens: int, after_tokens: int) -> float:
    return num_tokens * (after_tokens + num_tokens / 2)


def read_step_costs(path: Path) -> StepCosts:
    """From the table that benchmarks/step_time.py prints."""
    try:
        lines = path.read_text().splitlines()
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read the step costs in {path}: {error}.") from None
    rows = np.array([row for line in lines if (row := _numbers(line))]).reshape(-1, 5)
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


def _numbers(line: str) -> list[float] | None:
    try:
        cells = [float(cell) for cell in line.strip().strip("|").split("|")[:5]]
    except ValueError:
        return None
    return cells if len(cells) == 5 and cells[4] > 0 and all(0 <= cell < 1e9 for cell in cells) else None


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
