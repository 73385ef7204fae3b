"""The edits that an overlay cannot show. Each is refused, since the old behaviour would pass for the new."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from torchsmith.accelerate.headers.preprocessed import in_real_folder, real_folder
from torchsmith.sdk.model import Sdk
from torchsmith.source.checkout.changes import changed_files
from torchsmith.source.checkout.describe import Checkout, version_numbers
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import read_if_present, read_text

FULL_BUILD = "It needs the full build: `torchsmith source build`."
OR_FULL_BUILD = "Or else, use the full build: `torchsmith source build`."

NAME_THEM = "Name the files before the `--`."
_SOURCES = (".cpp", ".cc")
_HEADERS = (".h", ".hpp", ".cuh", ".inl", ".in")
_LIBRARY_FOLDERS = ("aten/", "c10/", "caffe2/", "torch/", "torchgen/", "tools/autograd/", "third_party/", "cmake/")
_TESTS = re.compile(r"(^|/)(tests?|benchmarks?)/|_test\.\w+$|\.(md|rst)$")
_REGISTRATION = re.compile(
    r"^\s*(?:static )?((?:STABLE_)?TORCH_LIBRARY\w*|C10_REGISTER_\w+|"
    r"C10_DEFINE_(?:[a-z]\w+|\w*REGISTRY\w*)|REGISTER_ALLOCATOR)\(",
    re.MULTILINE,
)
_OPERATORS = "ATen/native/native_functions.yaml"
# From 2.10 on, installing puts most headers inside a test of this macro.
_WRAPPED = re.compile(r"#if [^\n]*\bTORCH_STABLE_ONLY\b[^\n]*\n(.*\n)#else\n#error [^\n]*\n#endif[^\n]*", re.DOTALL)


class Refused(TorchsmithError):
    def __init__(self, cause: str, next_step: str = FULL_BUILD) -> None:
        super().__init__(cause, next_step)


def refuse_unfit_file(path: Path, name: str) -> None:
    if path.suffix in _HEADERS:
        raise Refused(f"{name} is a header, and every file of the SDK that includes it would keep the old text")
    if path.suffix == ".yaml" or name.startswith(("torchgen/", "tools/", "aten/src/ATen/templates/")):
        raise Refused(f"{name} goes into generated code, which the SDK has compiled in")
    if path.suffix == ".py":
        raise Refused(f"{name} is Python, and the SDK's own copy would run", "Use `torchsmith source setup --nightly`.")
    if path.suffix not in _SOURCES or re.search(r"(^|/)(cuda|cudnn|hip|mps|xpu|vulkan|metal)/", name):
        raise Refused(f"{name} is no C++ source of libtorch's CPU libraries")
    if path.is_file() and (found := _REGISTRATION.search(read_text(path))):
        raise Refused(f"{name} has {found[1]}, and would register a second time what the SDK has registered")


def edited_files(checkout: Checkout, base: str | None) -> list[str]:
    """Those that go into libtorch, since the SDK's own commit."""
    return list(filter(_is_of_libtorch, changed_files(checkout, base) or ())) if base else []


def _is_of_libtorch(name: str) -> bool:
    return name == "CMakeLists.txt" or (name.startswith(_LIBRARY_FOLDERS) and not _TESTS.search(name))


def refuse_without_history(checkout: Checkout, names: Iterable[str]) -> None:
    for name in filter(_is_of_libtorch, names):
        raise Refused(
            f"{checkout.root} has no git history, so nothing shows what you removed from {name} or changed in it",
            f"With your edits set aside, run `git init && git add -A && git commit -m Import`. {OR_FULL_BUILD}",
        )


def refuse_unfit_edits(checkout: Checkout) -> None:
    """What is known before an SDK has been downloaded."""
    if (changed := changed_files(checkout)) is None:
        raise UsageError(f"there is nothing to try: {checkout.root} has no git history", NAME_THEM)
    for name in filter(_is_of_libtorch, changed):
        refuse_unfit_file(checkout.root / name, name)


def refuse_other_version(checkout: Checkout, sdk: Sdk, release: str | None) -> None:
    if version_numbers(sdk.version) not in map(version_numbers, [checkout.version, release or ""]):
        raise Refused(
            f"the checkout is PyTorch {checkout.version}, and the SDK in {sdk.root} is {sdk.version}",
            f"Name one of the same version with --sdk, or check out v{sdk.version}. {OR_FULL_BUILD}",
        )


def refuse_other_operators(checkout: Checkout, sdk: Sdk) -> None:
    packaged = sdk.root.parent / "torchgen" / "packaged" / _OPERATORS
    if packaged.is_file() and _differ(packaged, checkout.root / "aten" / "src" / _OPERATORS):
        raise Refused("the checkout's native_functions.yaml is not the one that the SDK was generated from")


def refuse_other_headers(checkout: Checkout, sdk: Sdk, included: Iterable[str], edited: Collection[str]) -> None:
    """An overlay is compiled against the SDK's headers, so the checkout's must say the same."""
    # By their real paths, since a compiler may follow a symbolic link, and conda has some among the headers.
    installed = {f"{real_folder(str(folder))}/": f"{folder.name}/" for folder in sdk.include_dirs[0].iterdir()}
    root = checkout.root.resolve()
    for header in map(Path, map(in_real_folder, sorted(included))):
        if folder := next(filter(str(header).startswith, installed), None):
            name = installed[folder] + str(header).removeprefix(folder)
            name = f"aten/src/{name}" if name.startswith("ATen/") else name
            is_generated = "/generated/" in name or name.endswith(("Config.h", "/version.h"))
            if not is_generated and (checkout.root / name).is_file() and _differ(header, checkout.root / name):
                raise Refused(
                    f"the header {name} is not the SDK's: it was edited, the checkout is at another commit, or"
                    " installing changes headers in a way that torchsmith does not know"
                )
        elif header.suffix in _HEADERS and header.is_relative_to(root):
            name = header.relative_to(root).as_posix()
            if name in edited:
                refuse_unfit_file(header, name)


def _differ(installed: Path, own: Path) -> bool:
    text, wanted = ("\n".join(read_if_present(path).splitlines()).strip() for path in (installed, own))
    return text != wanted and not ((inside := _WRAPPED.fullmatch(text)) and inside[1].strip() == wanted)
