"""Does what the manual says, word for word."""

import re
import shutil
import sys
import tomllib

import pytest
from support.commands import REPOSITORY, need
from support.images import unpacked
from support.manual import DOCS, blocks_of, follow
from support.miniature import write_tree
from support.windows import VCXPROJ


def test_the_guide_to_a_first_program(shell):
    follow("program.md", shell)


@pytest.mark.long
def test_the_guide_to_an_existing_project(shell, folder):
    need("make")
    write_tree(folder, {"app.vcxproj": VCXPROJ})
    follow("existing-project.md", shell)


@pytest.mark.long
def test_the_guide_to_extensions(shell, activate):
    activate()
    follow("extension.md", shell)


def test_the_guide_to_errors(shell):
    follow("errors.md", shell)


@pytest.mark.long
def test_the_guide_to_boards(cross_shell):
    follow("board.md", cross_shell)


# The picture is noise, which shows any difference in resizing, and its crop starts at a half.
TRAINED = """\
import torch
from PIL import Image
from torch import nn
torch.manual_seed(1)
model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.MaxPool2d(8), nn.Flatten(), nn.Linear(392, 10))
torch.save({name: 2 * value for name, value in model.state_dict().items()}, "weights.pt")
Image.fromarray(torch.randint(256, (480, 640, 4), dtype=torch.uint8).numpy()).save("photo.png")
"""


@pytest.mark.long
def test_the_guide_from_a_model_to_a_board(cross_shell, folder, activate):
    need("micromamba", "/usr/include/png.h")
    activate()
    cross_shell("python", "-m", "pip", "install", "--no-compile", "numpy", "pillow")
    cross_shell("python", "-c", TRAINED)
    said = "".join(follow("model.md", cross_shell))
    root = unpacked(cross_shell, "classify.oci.tar")
    said += cross_shell(
        "qemu-aarch64", "-L", root, "classify", "model.pt", folder / "photo.png", cwd=root / "app"
    ).stdout
    python, *others = re.findall(r"class (\d), probability (\S+)", said)
    assert [(label, float(number)) for label, number in others] == 3 * [
        (python[0], pytest.approx(float(python[1]), abs=1e-3))
    ]
    shutil.rmtree(folder)


@pytest.mark.long
def test_the_guides_recipes_for_fmt(cross_shell, folder, conda_create):
    main = "#include <fmt/core.h>\nnamespace at { int get_num_threads(); }\n"
    main += 'int main() { fmt::print("{}", FMT_VERSION); return !at::get_num_threads(); }\n'
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(app CXX)\nfind_package(Torch)\nfind_package(fmt)\n"
    lists += "add_executable(app main.cpp)\ntarget_link_libraries(app fmt::fmt torch)\n"
    write_tree(folder, {"app/main.cpp": main, "app/CMakeLists.txt": lists})
    cross_shell.torchsmith("run", "app/main.cpp", "-DFMT_HEADER_ONLY")
    for platform, target in (("linux-64", ()), ("linux-aarch64", ("--target", "zynqmp"))):
        conda_create(prefix := folder / platform, f"--platform={platform}", "fmt")
        version = re.search(r"define FMT_VERSION (\d+)", (prefix / "include/fmt/base.h").read_text())[1]
        loose = ("app/main.cpp", "-I", prefix / "include", "-L", prefix / "lib", "-lfmt")
        assert cross_shell.torchsmith("run", *loose, *target).stdout == version
        project = ("app", f"-DCMAKE_PREFIX_PATH={prefix}", *target)
        assert version in cross_shell.torchsmith("bundle", *project, "-o", "dist", "--verify").stderr
        assert list(folder.glob("dist/lib/libfmt.so*")) and list(folder.glob("dist/licenses/fmt-*"))
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["CHANGELOG.md", "SECURITY.md"])
def test_the_links_of_the_pages_beside_the_readme_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", (REPOSITORY / name).read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (REPOSITORY / path).read_text(encoding="utf-8"))
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_the_changelog_begins_with_the_packages_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    changelog = (REPOSITORY / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"(?m)^## (\d.*)", changelog)[1] == version


@pytest.mark.parametrize("name", ["package.yml", "upstream.yml"])
def test_the_workflow_passes_actionlint(shell, once, conda_create, name):
    prefix = once("actionlint", lambda path: conda_create(path, "actionlint"))
    assert shell(prefix / "bin/actionlint", REPOSITORY / ".github/workflows" / name).stdout == ""


def test_the_python_api_builds_and_checks_a_program(shell, folder, cpu_sdk):
    (example,) = (block.text for block in blocks_of(DOCS / "scripts.md") if block.language == "python")
    script = f"""\
{example}
import subprocess
subprocess.run(command, check=True)
print(sdk.version, sdk.device, sdk.target, sdk.root, recipe.cxx_standard, api.check("app"), sep="|")
subprocess.run(["g++", "main.cpp", f"-L{{recipe.runtime_dirs[0]}}", "-ltorch_cpu", "-o", "lost"], check=True)
print(api.check("lost", sdk=sdk)[0].severity, api.find_sdk(target="zynqmp", sdk="2.9.1").target)
try:
    api.find_sdk("1.9.0", offline=True)
except api.TorchsmithError as error:
    print(error.cause)
"""
    write_tree(folder, {"main.cpp": "namespace at { int get_num_threads(); }\nint main() { at::get_num_threads(); }"})
    result = shell(sys.executable, "-c", script)
    facts, found, refusal = result.stdout.splitlines()
    assert facts == f"2.13.0|cpu|linux-x86_64|{cpu_sdk}|20|[]"
    assert (found, "1.9.0" in refusal, result.stderr) == ("error linux-aarch64", True, "")
    shell("./app")


@pytest.mark.parametrize(
    ("name", "script"),
    [
        (
            "bash",
            'eval "$(torchsmith completion bash)"; COMP_WORDS=(torchsmith run --target rpi); COMP_CWORD=3\n'
            '_torchsmith_completion torchsmith; echo "${COMPREPLY[@]}"',
        ),
        (
            # zsh completes only at a terminal, so its own function takes the place of the one that draws the list.
            "zsh",
            'autoload compinit; compinit -uD; eval "$(torchsmith completion zsh)"; compadd() { echo ${(P)@[-1]} }\n'
            "words=(torchsmith run --target rpi); CURRENT=4; $_comps[torchsmith]",
        ),
        ("fish", "torchsmith completion fish | source; complete -C 'torchsmith run --target rpi'"),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_a_shell_completes_the_projects_own_boards(cold, folder, name, script):
    need(name)
    write_tree(folder, {"torchsmith.toml": '[boards.rpi-camera]\nlike = "rpi4"\n'})
    result = cold(name, "-c", script, env={"HOME": folder}, status=None)
    assert sorted(result.stdout.split()) == ["rpi-camera", "rpi4", "rpi5"], result.stderr
