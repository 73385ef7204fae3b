"""SDKs of a few kilobytes, laid out as the real ones are. For layouts and faults that no registry offers."""

import json
import struct
import zipfile
from pathlib import Path

TARGETS = """\
set_target_properties(torch_cpu PROPERTIES
  INTERFACE_COMPILE_DEFINITIONS "USE_DISTRIBUTED;USE_RPC"
)
set_target_properties(torch_cpu_library PROPERTIES
  INTERFACE_COMPILE_DEFINITIONS "\\$<TARGET_PROPERTY:torch_cpu,INTERFACE_COMPILE_DEFINITIONS>"
)
"""


def elf(needed=(), rpath="", names=b"", machine=62, *, defines=(), wants=()):
    """A shared library with a dynamic section and no code."""
    strings = b"\0.dynstr\0" + names + b"\0"
    tags = []
    for tag, text in [*((1, name) for name in needed), *([(15, rpath)] if rpath else [])]:
        tags.append((tag, len(strings)))
        strings += text.encode() + b"\0"
    symbols = b""
    for name in (*defines, *wants):
        symbols += struct.pack("<IBxH16x", len(strings), 0x12, name in defines)
        strings += name.encode() + b"\0"
    strings_at = 64 + 2 * 56
    dynamic = b"".join(struct.pack("<QQ", *tag) for tag in [*tags, (5, strings_at), (10, len(strings)), (0, 0)])
    dynamic_at = strings_at + len(strings)
    end = dynamic_at + len(dynamic)
    header = b"\x7fELF\2\1\1".ljust(16, b"\0") + struct.pack(
        "<HHIQQQIHHHHHH", 3, machine, 1, 0, 64, end, 0, 64, 56, 2, 64, 3 if symbols else 2, 1
    )
    load = struct.pack("<IIQQQQQQ", 1, 4, 0, 0, 0, end, end, 8)
    segment = struct.pack("<IIQQQQQQ", 2, 4, dynamic_at, dynamic_at, 0, len(dynamic), len(dynamic), 8)
    sections = bytes(64) + struct.pack("<IIQQQQIIQQ", 1, 3, 0, 0, strings_at, len(strings), 0, 0, 1, 0)
    if symbols:
        sections += struct.pack("<IIQQQQIIQQ", 0, 11, 0, 0, end + 3 * 64, len(symbols), 1, 0, 1, 24) + symbols
    return header + load + segment + strings + dynamic + sections


def pe(needed=(), machine=0x8664):
    """A DLL that imports one function from each of `needed`."""
    base = 0x1000
    table_size = 20 * (len(needed) + 1)
    table, data = b"", b""
    for name in needed:
        at = base + table_size + len(data)
        table += struct.pack("<5I", at, 0, 0, at + 20, at)
        data += (struct.pack("<QQ", at + 16, 0) + b"\0\0f\0" + name.encode()).ljust(64, b"\0")
    section = (table + bytes(20) + data).ljust(0x1000, b"\0")
    optional = struct.pack(
        "<HBBIIIIIQII6HIIIIHHQQQQII",
        0x20B,
        *[0] * 7,
        1 << 32,
        0x1000,
        0x200,
        *[0] * 7,
        0x2000,
        0x200,
        0,
        3,
        *[0] * 6,
        16,
    )
    optional += (bytes(8) + struct.pack("<II", base, table_size)).ljust(128, b"\0")
    headers = b"MZ".ljust(60, b"\0") + struct.pack("<I", 64) + b"PE\0\0"
    headers += struct.pack("<HHIIIHH", machine, 1, 0, 0, 0, len(optional), 0x2022) + optional
    headers += struct.pack("<8sIIIIIIHHI", b".idata", 0x1000, base, 0x1000, 0x200, 0, 0, 0, 0, 0x40000040)
    return headers.ljust(0x200, b"\0") + section


def import_library(symbols=()):
    """An archive with a symbol table and no members."""
    table = struct.pack(">I", len(symbols)) + bytes(4 * len(symbols)) + b"".join(s.encode() + b"\0" for s in symbols)
    return b"!<arch>\n" + f"{'/':48}{len(table):<10}`\n".encode() + table


def sdk_files(
    version="2.13.0", *, system="linux", cuda=None, cxx11=True, debug=False, standard=20, needs=(), machine=62
):
    """The files below an SDK's root. `cuda` is a version such as 13.0."""
    files = {
        "include/ATen/ATen.h": "#pragma once\n",
        "include/torch/csrc/api/include/torch/torch.h": "#pragma once\n",
        "share/cmake/Torch/TorchConfig.cmake": f"set_target_properties(torch PROPERTIES CXX_STANDARD {standard})\n",
        "share/cmake/Torch/TorchConfigVersion.cmake": f'set(PACKAGE_VERSION "{version}")\n',
        "share/cmake/Caffe2/Caffe2Targets.cmake": TARGETS,
    }
    needs_of = {"c10": [], "torch_cpu": ["c10"], "torch": ["torch_cpu"]}
    if cuda:
        needs_of |= {"c10_cuda": ["c10"], "torch_cuda": ["c10_cuda", "torch_cpu"], "torch": ["torch_cpu", "torch_cuda"]}
    for name, others in needs_of.items():
        more = list(needs) if name == ("torch_cuda" if cuda else "torch_cpu") else []
        if system == "windows":
            runtime = "MSVCP140D.dll" if debug else "MSVCP140.dll"
            files[f"lib/{name}.dll"] = pe([*(f"{other}.dll" for other in others), runtime, "KERNEL32.dll", *more])
            files[f"lib/{name}.lib"] = import_library(["?warp_size@cuda@at@@YAHXZ"] if name == "torch_cuda" else [])
        else:
            symbol = b"_ZN3c105ErrorC1ENSt7__cxx1112basic_string" if cxx11 else b"_ZN3c105ErrorC1ESs\0_ZNSt7__cxx11"
            needed = [*(f"lib{other}.so" for other in others), "libstdc++.so.6", *more]
            files[f"lib/lib{name}.so"] = elf(needed, "$ORIGIN", symbol, machine)
    return files


def under(prefix, files):
    return {f"{prefix}/{name}": content for name, content in files.items()}


def zip_files(version="2.13.0", tag="cpu", **facts):
    return under("libtorch", {**sdk_files(version, **facts), "build-version": f"{version}+{tag}\n"})


def wheel_files(version="2.13.0", tag="cpu", **facts):
    module = f"__version__ = '{version}+{tag}'\ncuda: Optional[str] = {facts.get('cuda')!r}\n"
    files = {**sdk_files(version, **facts), "version.py": module, "__init__.py": "raise SystemExit('imported')\n"}
    return under("torch", {**files, "lib/libtorch_python.so": elf(), "bin/test_jit": elf()})


def write_tree(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(root)


def write_zip(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return path


def write_package(path, files, **metadata):
    """A .pt2 package from AOTInductor. `metadata` has the keys of its JSON file, without `AOTI_`."""
    facts = json.dumps({f"AOTI_{key.upper()}": value for key, value in {"device_key": "cpu", **metadata}.items()})
    members = under("model/data/aotinductor/model", {"a_metadata.json": facts, **files})
    return write_zip(path, {**members, "model/archive_format": "pt2"})


def write_npy(path, kind, shape, data, order="False"):
    header = f"{{'descr': '{kind}', 'fortran_order': {order}, 'shape': {shape}, }}\n".encode()
    path.write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + data)
    return path


def write_wheel(folder, name, version, files, requires=(), platform="manylinux_2_28_x86_64"):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    record = {
        "METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: cp311-cp311-{platform}\n",
        "RECORD": "",
    }
    return write_zip(folder / f"{stem}-cp311-cp311-{platform}.whl", {**files, **under(f"{stem}.dist-info", record)})
