"""Times a Mamba-2 layer between its projections, against the card's copy rate in the same run. Needs a GPU.

    python -m benchmarks.mamba [--model nano] [--batches 1 64] [--prompts 2048]

benchmarks/recurrent.py says how. A kernel that wrote the state in every step could reach 50%.
"""

from collections.abc import Sequence

from benchmarks.recurrent import RecurrentLayer, argument_parser, report
from kvrelay_kernels.mamba import select
from testing.mamba_steps import MambaShape, MambaStep

SHAPES = {
    "nano": MambaShape(),
    "super": MambaShape(num_heads=128),
    "nano-9b-v2": MambaShape(num_heads=128, head_dim=80),
}


def mamba_layer(shape: MambaShape) -> RecurrentLayer:
    state_bytes = 4 * shape.num_heads * shape.head_dim * shape.state_size
    # The state is written by the token that finds the buffer full, and the buffer is then empty.
    return RecurrentLayer(select, MambaStep, shape, state_bytes, lambda capacity: capacity + 1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", choices=SHAPES, default="nano")
    options = parser.parse_args(arguments)
    report(mamba_layer(SHAPES[options.model]), options)


if __name__ == "__main__":
    main()
