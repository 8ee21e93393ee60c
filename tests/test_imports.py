import graphlib
import tomllib

import grimp

from testing import REPOSITORY


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and those for type checkers count too."""
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]
    graph = grimp.build_graph(*settings["root_packages"], cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "kvrelay_cli.main" in imports["kvrelay_cli.__main__"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle
