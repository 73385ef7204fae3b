"""Fuzzes one of support/readers.py, for five minutes. The other arguments are libFuzzer's."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["torchsmith", "zipfile", "tarfile"]):
    # Something has imported these already, and so without counters.
    for module in ("zipfile", "tarfile"):
        sys.modules.pop(module, None)
    import tarfile
    import zipfile

    from support import miniature, readers
    from support.windows import LLVM, VCXPROJ

HERE = Path(__file__).parent.resolve()


def binaries(folder):
    (folder / "a.cpp").write_text("int other(); inline int one() { return other(); } int two() { return one(); }")
    clang = [LLVM / "clang++", "a.cpp", "-fuse-ld=lld", "-nostdlib"]
    for command in (
        [*clang, "-c", "-o", "elf.o"],
        [*clang, "-shared", "-fPIC", "-Wl,-rpath,a", "-lm", "-o", "elf.so"],
        [*clang, "-shared", "--target=armv7-linux-gnueabihf", "-o", "arm.so"],
        [*clang, "-shared", "--target=arm64-apple-macos14", "-Wl,-undefined,dynamic_lookup,-rpath,a", "-o", "a.dylib"],
        [*clang, "-c", "--target=x86_64-windows-msvc", "-Xclang", "--dependent-lib=msvcrt", "-o", "a.obj"],
        [LLVM / "lld-link", "/dll", "/noentry", "/nodefaultlib", "/force", "/export:?two@@YAHXZ", "a.obj"],
        [LLVM / "llvm-ar", "rc", "elf.a", "elf.o"],
        [LLVM / "llvm-lib", "a.obj", "/out:static.lib"],
    ):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    miniature.write_tree(folder, {"imports.dll": miniature.pe(["c10.dll"]), "small.so": miniature.elf(["libc10.so"])})


def archives(folder):
    model = {"m/constants.pkl": "", "m/version": "3", "m/code/a.py": "torch.relu(x)"}
    miniature.write_zip(folder / "model.pt", model)
    for method in ("STORED", "DEFLATED", "BZIP2", "LZMA"):
        with zipfile.ZipFile(folder / method, "w", getattr(zipfile, f"ZIP_{method}")) as archive:
            archive.writestr("a/é", "text" * 9)
            link = zipfile.ZipInfo("a/link")
            link.external_attr = 0o120777 << 16
            archive.writestr(link, "../a")
    with tarfile.open(folder / "a.tar.gz", "w:gz") as archive:
        archive.add(folder / "STORED", "a/torchsmith-bundle.json")


def logs(folder):
    miniature.write_tree(folder, {path.name: path.read_bytes() for path in HERE.glob("logs/*.log")})


def projects(folder):
    texts = [
        VCXPROJ,
        '[{"directory": ".", "file": "a.cpp", "command": "g++ -std=c++14 -Itorch/include -DA=1 -c a.cpp"}]',
        '{ // note\n"a": {"b": [{"name": "c"},], /* more */ }}',
        "CMAKE_HOME_DIRECTORY:INTERNAL=a\nCMAKE_PROJECT_NAME:STATIC=Torch\nCMAKE_CXX_COMPILER:FILEPATH=g++\n",
        'format = 1\nsdk = "2.13.0"\n[boards.a]\nlike = "rpi4"\n[profiles.c]\nset = { A = 1 }\n',
    ]
    miniature.write_tree(folder, {str(number): text for number, text in enumerate(texts)})


def main(reader, *options):
    with tempfile.TemporaryDirectory(prefix="torchsmith-fuzz-") as name:
        os.environ["TORCHSMITH_HOME"] = f"{name}/home"
        os.chdir(name)
        (seeds := Path(name, "seeds")).mkdir()
        {"binary": binaries, "archive": archives, "log": logs, "project": projects}[reader](seeds)
        usual = ["-max_total_time=300", "-timeout=5", "-rss_limit_mb=1024"]
        usual += [f"-artifact_prefix={HERE}/crashes/{reader}-"]
        atheris.Setup(
            [__file__, str(seeds), *usual, *options], lambda data: readers.read(reader, data, Path(name, "in"))
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
