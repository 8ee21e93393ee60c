import graphlib
import tomllib

import grimp
import pytest

from testing import REPOSITORY


@pytest.fixture(scope="module")
def graph():
    """Imports inside functions and those for type checkers count too."""
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]
    return grimp.build_graph(*settings["root_packages"], cache_dir=None)


def test_no_modules_import_each_other_in_a_circle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "kvrelay_cli.main" in imports["kvrelay_cli.__main__"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle


def test_no_folders_import_each_other_in_a_circle(graph):
    imports = {}
    for package in graph.modules:
        children = graph.find_children(package)
        for child in children:
            imports[child] = {
                other
                for other in children - {child}
                if graph.direct_import_exists(importer=child, imported=other, as_packages=True)
            }
    assert "kvrelay_router.inputs" in imports["kvrelay_router.api"]
    graphlib.TopologicalSorter(imports).prepare()
