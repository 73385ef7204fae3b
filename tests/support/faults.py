"""Causes a fault, asks torchsmith about it, and takes from the printed fix what is to be typed."""

import json
import re
import shlex
from pathlib import Path

# Declared here as torch's headers declare them, which spares each test a compile of those headers.
THREADS = "namespace at { int get_num_threads(); }\nint main() { return at::get_num_threads() < 1; }\n"
STRINGS = """\
#include <string>
namespace c10 { std::string demangle(const char*); }
int main() { return c10::demangle("i") != "int"; }
"""


class Diagnosis:
    def __init__(self, findings, kind, severity):
        assert findings, f"nothing was found, in place of {kind}"
        first = findings[0]
        assert (first["id"], first["confidence"], first["severity"]) == (kind, "proven", severity), findings
        self.findings, self.fix = findings, first["fix"]
        self.text = " ".join([first["summary"], *first["evidence"]])
        self.quoted = re.findall(r"`([^`]+)`", self.fix)

    def typed(self, index=0):
        return shlex.split(self.quoted[index])


def explained(shell, kind, *command, severity="error", options=(), **how):
    """Runs a command that fails. Its first finding must be `kind`, proven."""
    result = shell.torchsmith("explain", "--json", *options, "--", *command, status=None, **how)
    findings = json.loads(result.stdout)["findings"]
    assert findings, result.stderr
    return Diagnosis(findings, kind, severity)


def checked(shell, kind, *arguments, severity="error", **how):
    findings = shell.json("check", *arguments, status=int(severity == "error"), **how)["findings"]
    return Diagnosis(findings, kind, severity)


def assert_sound(shell, *arguments, **how):
    assert shell.json("check", *arguments, **how)["findings"] == []


def includes(sdk):
    return [f"-I{sdk}/include", f"-I{sdk}/include/torch/csrc/api/include"]


def links(sdk, *names):
    folder = Path(sdk, "lib")
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", *(f"-l{name}" for name in names or ("torch_cpu", "c10"))]


def cmake_lists(*lines, minimum="3.18"):
    head = [f"cmake_minimum_required(VERSION {minimum})", "project(demo CXX)", "find_package(Torch REQUIRED)"]
    return "\n".join([*head, "add_executable(demo main.cpp)", *lines, ""])
