"""pyproject.toml admits only releases between the oldest and the newest that the tests run on."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from testing import REPOSITORY

DECLARED = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]


def minor_releases_tested(name):
    lines = [
        line for path in REPOSITORY.glob(".ci/constraints*.txt") for line in path.read_text().split("\n")
    ]
    pins = [line.split("==") for line in lines if line and not line.startswith("#")]
    return sorted(
        tuple(map(int, version.split(".")[:2]))
        for pinned, version in pins
        if canonicalize_name(pinned) == canonicalize_name(name)
    )


@pytest.mark.parametrize(
    "requirement", list(map(Requirement, DECLARED)), ids=lambda requirement: requirement.name
)
def test_a_range_runs_from_the_oldest_tested_release_to_the_newest(requirement):
    tested = minor_releases_tested(requirement.name)
    assert tested, f"pin {requirement.name} in .ci/constraints.txt"
    oldest, newest = tested[0], tested[-1]
    assert requirement.specifier == SpecifierSet(f">={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}")
