"""What torchsmith takes for granted about PyTorch's source. Each is checked where a command relies on it."""

import os
from enum import Enum

from torchsmith.system.errors import TorchsmithError

_UNCHECKED = "TORCHSMITH_UNCHECKED"


class Assumption(Enum):
    HOOK = "CMake runs torchsmith's hook after the top project(), and again at its end"
    SETTINGS = "the build type and the compiler launchers stay as torchsmith sets them"
    CONFIG_HEADER = "each build folder gets its own ATen/Config.h"
    LIBRARY_FOLDER = "the shared library c10 is written to lib or bin in the build folder"
    AUTOGRAD_SOURCES = "autograd's code is generated in torch/csrc/autograd/generated, or in the build folder"
    NCCL_PIN = "a checkout without NCCL names its release in .ci/docker/ci_commit_pins"
    PYTHON_BACKEND = "setuptools or scikit-build-core builds the Python package"
    EDITABLE_INSTALL = "after an editable install, Python finds torch in the checkout"
    NIGHTLY_CUDA = "tools/nightly.py or its build matrix lists the CUDA versions of the nightlies"
    GENERATOR_TARGETS = "the targets ATEN_CPU_FILES_GEN_TARGET and generate-torch-sources generate the headers"
    OPERATOR_LIST = "native_functions.yaml is a list of entries that start with func"
    SELECTIVE_BUILD = "torchgen.gen writes the files that register kernels, for a list of operators"
    DOCS_LAYOUT = "make html writes build/html/index.html, and check-doxygen.sh checks the C++ pages"

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")

    def check(self, holds: object, otherwise: str) -> None:
        """`otherwise` says what was found instead."""
        if not holds and self.label not in os.environ.get(_UNCHECKED, "").replace(",", " ").split():
            raise TorchsmithError(
                f"this checkout breaks the assumption {self.label}, that {self.value}: {otherwise}",
                f"Upgrade torchsmith, or use an earlier PyTorch. To go on regardless, set {_UNCHECKED}={self.label}.",
            )
