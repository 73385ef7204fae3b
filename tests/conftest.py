import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Whatever the developer has set up for their own work must not decide a test.
for name in list(os.environ):
    is_ours = name.startswith(("TORCHSMITH_", "CCACHE_")) and name != "TORCHSMITH_TEST_CACHE"
    if is_ours or name in {
        *("LIBTORCH", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH", "CXX", "CXXFLAGS", "LDFLAGS"),
        *("NO_COLOR", "CLICOLOR_FORCE", "TORCH_CUDA_ARCH_LIST", "CUDAHOSTCXX", "PYTHONDONTWRITEBYTECODE"),
    }:
        del os.environ[name]
# A test that needs conda-forge's packages serves them itself. Any other must not reach out for them.
os.environ["TORCHSMITH_CONDA_MIRROR"] = "file:///no-mirror"
# Work in the background would change which compiled headers another test gets.
os.environ["TORCHSMITH_FOLLOW_UP"] = "0"
