"""The table of measured steps, as people save and edit it."""

import pytest

from kvrelay_cli.commands.simulate.step_costs import BUILT_IN, read_step_costs
from kvrelay_core.errors import StartupError

TABLE = BUILT_IN.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_was_saved_on_windows_gives_the_same_costs(tmp_path, encoding):
    (path := tmp_path / "steps.md").write_text(TABLE[TABLE.index("| 1 |") :], encoding, newline="\r\n")
    assert read_step_costs(path) == read_step_costs(BUILT_IN)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("3.96", "3,96", 7),
        ("3.96", "3.96 ms", 7),
        ("3.96", "", 7),
        ("3.96", "nan", 7),
        ("| 1 | 2048", "| 1 | 2.048", 7),
        ("| 0 | 0 | 3.96 | 3.82 | 96% |", "|", 7),
        ("Decoding | Context", "Context | Decoding", 4),
    ],
)
def test_a_row_that_cannot_be_read_is_refused_by_its_line(tmp_path, old, new, line):
    (path := tmp_path / "steps.md").write_text(TABLE.replace(old, new))
    with pytest.raises(StartupError, match=f"Line {line} of"):
        read_step_costs(path)
