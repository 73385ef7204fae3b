"""`torchsmith-c++` leaves what the compiler and the linker behind it would leave."""

import pytest
from support.miniature import write_tree

TENSOR = "#include <ATen/core/Tensor.h>\n"
LINKS = {
    "a library that lacks a dependency": (
        "int plugin(); int main() { return plugin(); }",
        ["-Wl,--as-needed", "-L.", "-lplugin", "-lhelper", "-Wl,-rpath,$ORIGIN"],
        42,
    ),
    "wrap": (
        'extern "C" { int val() { return 1; } int __wrap_val() { return 2; } } int main() { return val(); }',
        ["-Wl,--wrap=val"],
        1,
    ),
    "a section found by its start": (
        '[[gnu::used, gnu::section("all")]] int one; [[gnu::weak]] extern int __start_all[], __stop_all[];'
        "int main() { return __stop_all - __start_all; }",
        ["-Wl,--gc-sections"],
        1,
    ),
}


@pytest.mark.parametrize("case", LINKS)
def test_a_link_gives_the_program_of_the_machines_own_linker(shell, folder, case):
    main, flags, status = LINKS[case]
    libraries = {"plugin": "int helper(); int plugin() { return helper(); }", "helper": "int helper() { return 42; }"}
    write_tree(folder, {"main.cpp": main, **{f"{name}.cpp": text for name, text in libraries.items()}})
    for name in libraries:
        shell("g++", "-shared", "-fPIC", f"{name}.cpp", "-o", f"lib{name}.so")
    for wrapper in ([], ["torchsmith-c++"]):
        assert shell(*wrapper, "g++", "main.cpp", *flags, "-o", "app").stdout == ""
        shell("./app", status=status)


@pytest.mark.parametrize("flags", [[], ["-c"]], ids=str)
def test_an_output_that_is_the_source_is_refused(shell, folder, flags):
    write_tree(folder, {"main.cpp": (text := TENSOR + "int main() {}")})
    assert "is the same as output" in shell("torchsmith-c++", *flags, "main.cpp", "-o", "./main.cpp", status=1).stderr
    assert (folder / "main.cpp").read_text() == text


@pytest.mark.parametrize("compiler", ["g++", "bundled"])
def test_a_failed_compile_leaves_no_path_of_the_cache_for_make(shell, folder, compiler):
    write_tree(folder, {"main.cpp": TENSOR + "int main() { typo; }"})
    shell("torchsmith-c++", "-MMD", "-c", "main.cpp", env={"TORCHSMITH_CXX": compiler}, status=1)
    assert (folder / "main.d").read_text().split() == ["main.o:", "main.cpp"]
