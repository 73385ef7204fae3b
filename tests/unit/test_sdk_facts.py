import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.miniature import elf, pe, sdk_files, under, wheel_files, write_tree, zip_files
from support.values import LINUX, WINDOWS, sdk_in

from torchsmith.binary.library import read_binary
from torchsmith.sdk.companions import missing_libraries, nvidia_requirements
from torchsmith.sdk.describe import describe, read_sdk
from torchsmith.sdk.layout import active_layout, find_layout, require_layout
from torchsmith.system.errors import DamagedFileError, NotAnSdkError

PACKAGES = "env/lib/python3.12/site-packages"


def read(path):
    return read_sdk(require_layout(path))


def test_a_zip_gives_its_facts(tmp_path):
    sdk = read(write_tree(tmp_path, zip_files("1.5.0", cxx11=False, standard=14)))
    assert (sdk.label, sdk.layout, sdk.target, sdk.cxx_standard, sdk.cxx11_abi) == (
        "1.5.0+cpu",
        "zip",
        LINUX,
        14,
        False,
    )
    assert sdk.defines == ("USE_DISTRIBUTED", "USE_RPC")
    assert list(sdk.libraries) == ["torch", "torch_cpu", "c10"]


@pytest.mark.parametrize("debug", [False, True])
def test_a_windows_zip_tells_debug_from_release_by_its_imports(tmp_path, debug):
    sdk = read(write_tree(tmp_path, zip_files("2.5.1", "cu124", system="windows", cuda="12.4", debug=debug)))
    assert (sdk.label, sdk.target, sdk.debug, sdk.cxx11_abi) == ("2.5.1+cu124", WINDOWS, debug, None)


def test_the_headers_guard_can_raise_the_standard(tmp_path):
    guard = "#error C++20 or later compatible compiler is required to use ATen.\n"
    assert read(write_tree(tmp_path, {**sdk_files(standard=17), "include/ATen/ATen.h": guard})).cxx_standard == 20


def test_a_wheel_brings_its_siblings(tmp_path):
    siblings = {
        "nvidia/cudnn/lib/libcudnn.so.9": elf(),
        "nvidia/cudnn/include/cudnn.h": "",
        "torch.libs/libgomp.so": elf(),
    }
    sdk = read(
        write_tree(tmp_path, {**wheel_files("2.14.1", "cu130", cuda="13.0", needs=["libcudnn.so.9"]), **siblings})
    )
    assert (sdk.layout, sdk.devices, sdk.cuda_major) == ("wheel", ("cpu", "cuda"), 13)
    assert sdk.runtime_dirs == (tmp_path / "torch/lib", tmp_path / "torch.libs", tmp_path / "nvidia/cudnn/lib")
    assert missing_libraries(sdk) == {}


@pytest.mark.parametrize("pointed_at", ["env", "env/bin/python", PACKAGES, f"{PACKAGES}/torch/share/cmake/Torch"])
def test_any_folder_that_people_point_at_leads_to_the_sdk(tmp_path, pointed_at):
    write_tree(tmp_path, {**under(PACKAGES, wheel_files()), "env/bin/python": ""})
    assert find_layout(tmp_path / pointed_at).root == tmp_path / PACKAGES / "torch"


@pytest.mark.parametrize(
    "built_into", [f"{PACKAGES}/torch", "my pytorch/torch", "my pytorch/build/install/cp312/torch"]
)
def test_an_editable_install_is_found_in_either_root(tmp_path, built_into):
    origin = {"url": (tmp_path / "my pytorch").as_uri(), "dir_info": {"editable": True}}
    record = {f"{PACKAGES}/torch-2.15.0.dist-info/direct_url.json": json.dumps(origin)}
    write_tree(tmp_path, {**record, "my pytorch/torch/__init__.py": "", **under(built_into, sdk_files("2.15.0"))})
    sdk = read(tmp_path / "env")
    assert (sdk.version, sdk.library_dir) == ("2.15.0", tmp_path / built_into / "lib")


def test_an_editable_install_may_have_its_headers_and_libraries_in_different_roots(tmp_path):
    for name, content in sdk_files().items():
        write_tree(tmp_path / ("checkout" if name.startswith("include") else PACKAGES) / "torch", {name: content})
    write_tree(tmp_path / PACKAGES, {"torch.egg-link": f"{tmp_path / 'checkout'}\n."})
    sdk = read(tmp_path / "env")
    assert (sdk.include_dirs[0], sdk.library_dir) == (
        tmp_path / "checkout/torch/include",
        tmp_path / PACKAGES / "torch/lib",
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (f"{PACKAGES}/shared.pth", "# comment\n/absent\n{base}/lib/python3.12/site-packages\r\n"),
        (f"{PACKAGES}/shared.pth", "../../../../my base/lib/python3.12/site-packages"),
        (f"{PACKAGES}/shared.pth", "import site; site.addsitedir('{base}/lib/python3.12/site-packages')"),
        ("env/pyvenv.cfg", "home = {base}/bin\ninclude-system-site-packages = true\n"),
    ],
)
def test_an_environment_may_get_its_torch_from_another_folder(tmp_path, monkeypatch, name, text):
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))
    monkeypatch.setenv("HOME", str(tmp_path))
    shared = write_tree(tmp_path / "my base/lib/python3.12/site-packages", wheel_files())
    write_tree(tmp_path, {f"{PACKAGES}/other.pth": "import os", "env/pyvenv.cfg": f"home = {tmp_path}/my base/bin"})
    assert active_layout() is None
    write_tree(tmp_path, {name: text.format(base=tmp_path / "my base")})
    assert active_layout().root == read(tmp_path / "env").root == shared / "torch"
    write_tree(tmp_path / PACKAGES, wheel_files())
    assert active_layout().root == tmp_path / PACKAGES / "torch"


def test_an_install_tree_takes_its_cuda_version_from_what_it_links(tmp_path):
    files = {**sdk_files(cuda="12.6"), "lib/libc10_cuda.so": elf(["libcudart.so.12"])}
    sdk = read(write_tree(tmp_path, files))
    assert (sdk.layout, sdk.device, sdk.cuda_major) == ("install-tree", "cu12", 12)


def test_remembered_facts_are_dropped_when_the_sdk_is_replaced(tmp_path):
    assert describe(require_layout(write_tree(tmp_path / "sdk", sdk_files()))).cxx11_abi
    assert not describe(require_layout(write_tree(tmp_path / "sdk", sdk_files(cxx11=False)))).cxx11_abi


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"notes.txt": ""}, "no include/ATen/ATen.h"),
        ({"include/ATen/ATen.h": ""}, "no lib folder"),
        ({"include/ATen/ATen.h": "", "lib/libtorch_cpu.a": ""}, "static build"),
        ({"include/ATen/ATen.h": "", "lib/libc10.so": elf(), "lib/libtorch.so": elf()}, "no torch_cpu"),
    ],
)
def test_a_folder_that_is_no_sdk_is_told_why(tmp_path, files, cause):
    with pytest.raises(NotAnSdkError, match=cause):
        read(write_tree(tmp_path / "sdk", files))


@pytest.mark.parametrize(
    ("cuda", "needs", "wanted"),
    [
        ("13.0", ["libnvshmem_host.so.3", "libcufft.so.12"], ["nvidia-cufft==12.*", "nvidia-nvshmem-cu13==3.*"]),
        ("12.6", ["libcudart.so.12", "libmpi.so.40"], ["nvidia-cuda-runtime-cu12>=12.6,<13"]),
    ],
)
def test_a_zip_that_lacks_nvidia_libraries_names_their_wheels(tmp_path, cuda, needs, wanted):
    sdk = read(write_tree(tmp_path, zip_files("2.12.0", f"cu{cuda.replace('.', '')}", cuda=cuda, needs=needs)))
    assert list(missing_libraries(sdk)) == needs
    assert nvidia_requirements(sdk, needs) == wanted


def test_a_windows_sdk_names_a_dll_that_it_lacks(tmp_path):
    sdk = sdk_in(tmp_path, system="windows", needs=["libomp140.x86_64.dll"])
    assert missing_libraries(sdk) == {"libomp140.x86_64.dll": tmp_path / "lib/torch_cpu.dll"}


@given(
    st.sampled_from([elf(["libc.so.6"], "$ORIGIN"), pe(["c10.dll"])[:0x280], b"\xcf\xfa\xed\xfe" + bytes(60)]),
    st.data(),
)
def test_a_damaged_binary_is_read_or_refused(tmp_path, sound, data):
    damaged = bytearray(sound[: data.draw(st.integers(0, len(sound)) | st.just(len(sound)))])
    for _ in range(3 if damaged else 0):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    (tmp_path / "library").write_bytes(damaged)
    try:
        assert all(isinstance(name, str) for name in read_binary(tmp_path / "library").needed)
    except DamagedFileError as error:
        assert "library" in error.cause
