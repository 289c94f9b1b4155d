"""The supported Python range, the dependency bounds and `constraints.txt` agree with each other."""

import re
import tomllib

import pytest
from helpers import ROOT, start_python, wait_for_output
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tfmel.models.diagnostics import FIRST_NUMPY_WITHOUT_TENSORFLOW, MIN_VERSIONS

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIREMENTS = [Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines]


@pytest.mark.parametrize("minor", range(11, 16))
def test_import_accepts_exactly_the_python_versions_in_the_metadata(minor):
    program = f"import sys; sys.version_info = (3, {minor}, 0); import tfmel"
    if f"3.{minor}.0" in SpecifierSet(PROJECT["requires-python"]):
        assert wait_for_output(start_python("-c", program)) == ""
    else:
        output = wait_for_output(start_python("-c", program), 2)
        assert output.count("\n") == 1 and f"3.12, 3.13 and 3.14, not 3.{minor}" in output


def test_readme_commands_use_the_pinned_python_and_constraints():
    version = (ROOT / ".python-version").read_text().strip()
    commands = [line for line in (ROOT / "README.md").read_text().splitlines() if "-m venv" in line]
    assert version in SpecifierSet(PROJECT["requires-python"]) and len(commands) == 2
    assert all(line.startswith(f"python{version} ") and "-c constraints.txt" in line for line in commands)


def test_constraints_pin_every_requirement_within_its_bounds():
    text = (ROOT / "constraints.txt").read_text()
    assert not re.search(r"://|^\s*-|\s/", text, re.MULTILINE), "an index URL, an option or a local path"
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", text, re.MULTILINE))
    for requirement in REQUIREMENTS:
        if (name := canonicalize_name(requirement.name)) not in ("tfmel", "h5py"):
            assert pins[name] in requirement.specifier, f"{requirement}: run .ci/update-constraints"


def test_doctor_bounds_equal_the_metadata():
    specifiers = {requirement.name: requirement.specifier for requirement in reversed(REQUIREMENTS)}
    for name, min_version in MIN_VERSIONS.items():
        assert f">={min_version}" in map(str, specifiers[name.removesuffix("-cpu")])
    assert f"<{FIRST_NUMPY_WITHOUT_TENSORFLOW}" in map(str, specifiers["numpy"])
