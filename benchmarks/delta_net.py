"""Times a delta net layer between its projections, against the card's copy rate in the same run. Needs a GPU.

    python -m benchmarks.delta_net [--batches 1 64] [--prompts 2048]

benchmarks/recurrent.py says how.
"""

from collections.abc import Sequence

from benchmarks.recurrent import RecurrentLayer, argument_parser, report
from kvrelay_kernels.delta import select
from testing.delta_steps import DeltaShape, DeltaStep

QWEN3_NEXT = DeltaShape()
STATE_BYTES = 4 * QWEN3_NEXT.num_key_heads * QWEN3_NEXT.group * QWEN3_NEXT.key_dim * QWEN3_NEXT.value_dim


def main(arguments: Sequence[str] | None = None) -> None:
    layer = RecurrentLayer(select, DeltaStep, QWEN3_NEXT, STATE_BYTES, lambda capacity: capacity)
    report(layer, argument_parser(__doc__).parse_args(arguments))


if __name__ == "__main__":
    main()
