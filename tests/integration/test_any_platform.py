"""What must hold with the machine's own compiler. Off Linux, these are the only tests beyond the unit suite."""

import pytest
from support.commands import REPOSITORY
from support.programs import EXAMPLES


@pytest.mark.parametrize(("name", "printed"), EXAMPLES.items(), ids=EXAMPLES)
def test_each_example_runs_on_the_fast_path_and_says_one_line(shell, name, printed):
    before = set((REPOSITORY / "examples").iterdir())
    result = shell.torchsmith("run", REPOSITORY / "examples" / f"{name}.cpp")
    assert result.stdout == printed
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("torchsmith:"))
    assert "libtorch 2.13.0+cpu (from the store)" in line
    assert set((REPOSITORY / "examples").iterdir()) == before


@pytest.mark.parametrize("template", ["train", "infer", "extension"])
def test_each_template_passes_its_test_in_a_debug_build(shell, template):
    shell.torchsmith("new", "project", "--template", template)
    assert "100% tests passed" in shell.torchsmith("test", "project", "-g", "--locked").stdout
