"""The libraries that every system of its kind has, or gets with the GPU's driver."""

import re

from torchsmith.system.target import System

VC_RUNTIME = re.compile(r"(?i)(msvcp|vcruntime|vcomp|concrt|vccorlib)140(_\w+)?(?<!d)\.dll")
"""Microsoft's redistributable: on most Windows machines, but no part of Windows."""
DEBUG_RUNTIME = re.compile(r"(?i)((msvcp|vcruntime|vcomp|concrt)140(_\d)?d(_\w+)?|ucrtbased)\.dll")
"""Only on machines with Visual Studio."""
ZLIB = "libz.so.1"
GPU_DRIVER = re.compile(r"(?i)lib(cuda|nvidia-ml)\.so.*|(nvcuda|nvml)\.dll")

_PART_OF = {
    "linux": re.compile(r"(ld-linux.*|ld-musl.*|lib(c|m|mvec|dl|rt|pthread|util|resolv|anl|gcc_s|stdc\+\+))\.so.*"),
    "macos": re.compile(r"/usr/lib/.*|/System/.*"),
    "windows": re.compile(
        r"(?i)(api-ms-win-.*|ext-ms-.*|ucrtbase|msvcrt|ntdll|kernel32|kernelbase|advapi32|avrt|bcrypt(primitives)?"
        r"|cabinet|cfgmgr32|com(base|ctl32|dlg32)|crypt32|d2d1|d3d(9|11|12|compiler_47)|dbghelp|dnsapi|dwmapi|dwrite"
        r"|dxgi|dxva2|gdi32|gdiplus|glu32|hid|imagehlp|imm32|iphlpapi|mf(plat|readwrite)?|mpr|msi|msimg32|mswsock"
        r"|ncrypt|netapi32|normaliz|ntoskrnl|odbc32|ole(32|acc|aut32)|opengl32|pdh|powrprof|propsys|psapi|rpcrt4"
        r"|sechost|secur32|setupapi|shcore|shell32|shlwapi|user32|userenv|usp10|uxtheme|version|winhttp|wininet"
        r"|winmm|winspool|wintrust|winusb|wldap32|ws2_32|wsock32|wtsapi32)\.(dll|drv|exe)"
    ),
}


def is_part_of(system: System, name: str) -> bool:
    return bool(_PART_OF[system].fullmatch(name))


def is_usually_there(system: System, name: str) -> bool:
    is_added = name == ZLIB or VC_RUNTIME.fullmatch(name) or GPU_DRIVER.fullmatch(name)
    return is_part_of(system, name) or bool(is_added)
