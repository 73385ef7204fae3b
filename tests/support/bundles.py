"""Looks at a bundle as the machine that gets it would."""

import hashlib
import json
import re
import subprocess
from pathlib import Path

from support.schema import check_document
from support.windows import SOURCES

# Tensor arithmetic that compiles in a moment, for any platform.
SQUARE = re.sub(r"__declspec\(dllimport\) ", "", (SOURCES / "matmul.h").read_text()).replace("#pragma once", "")
SQUARE += "int main() { print_square(1); }\n"
SQUARED = "7 10 15 22\n"


def manifest_of(bundle):
    """It must list each file that is there, with its real size and hash."""
    manifest = json.loads((bundle / "torchsmith-bundle.json").read_text())
    check_document("bundle-manifest", manifest)
    there = {path.relative_to(bundle).as_posix() for path in bundle.rglob("*") if not path.is_dir()}
    assert there == {entry["path"] for entry in manifest["files"]} | {"torchsmith-bundle.json"}
    for entry in manifest["files"]:
        if "link" not in entry:
            with (bundle / entry["path"]).open("rb") as stream:
                assert hashlib.file_digest(stream, "sha256").hexdigest() == entry["sha256"]
                assert stream.tell() == entry["size"]
    return manifest


def names_in(manifest, *roles):
    return {Path(entry["path"]).name for entry in manifest["files"] if entry["role"] in roles}


def bytes_in(bundle):
    return sum(path.lstat().st_size for path in bundle.rglob("*") if not path.is_dir())


def run_bare(*argv, status=0):
    """With no variable set, from another folder."""
    result = subprocess.run(argv, env={}, cwd="/", capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stderr
    return result.stdout


def loaded_from_outside(program):
    """By the word of the real loader."""
    listing = subprocess.run([program], env={"LD_TRACE_LOADED_OBJECTS": "1"}, capture_output=True, text=True).stdout
    assert "not found" not in listing
    paths = [Path(path).resolve() for path in re.findall(r"=> (.+) \(0x", listing)]
    return {re.sub(r"\.so.*", "", path.name) for path in paths if not path.is_relative_to(program.parent)}
