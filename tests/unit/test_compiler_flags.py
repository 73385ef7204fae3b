"""A compiler's flags on the command line of `run`, `build` and the like."""

import shlex

import click
import pytest

from torchsmith.cli import options
from torchsmith.cli.main import torchsmith


def given(text, command="build"):
    return torchsmith.commands[command].make_context(command, shlex.split(text)).params


@pytest.mark.parametrize("command", ["run", "build", "debug", "profile", "bundle -o out", "test"])
def test_flags_keep_their_order_and_values(command):
    flags = "-pthread -g3 -w -U A -UB -O -Wall -glldb -pedantic --param max-inline-insns-auto=5 --coverage -O2 -m64"
    name, _, more = command.partition(" ")
    chosen = options.build_options(given(f"{flags} folder {more}", name))
    assert (chosen.flags, chosen.debug_info) == (tuple(flags.split()), False)


def test_own_options_and_their_values_stay_apart():
    params = given("-gvj4 -o -w --bin -pthread -D -U -lm -I inc -std c++23 -f openmp -Xlinker -s a.cpp")
    wanted = {"debug_info": True, "verbose": True, "jobs": 4, "output": "-w", "program": "-pthread"}
    wanted |= {"defines": ("-U",), "libraries": ("m",), "flags": ("-std=c++23", "-fopenmp", "-Wl,-s")}
    assert {name: params[name] for name in wanted} == wanted
    assert given("a.cpp -w -- -c -g3", "run")["arguments"] == ("-c", "-g3")


def test_a_later_u_cancels_a_d():
    assert given("-DA=1 -D B -DC -UA -U B -DA=2")["defines"] == ("C", "A=2")


def test_paths_are_meant_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here.h").touch()
    flags = options.build_options(given("-isystem 'not yet' -include here.h -include vector @more -MMD")).flags
    here, later, more = (tmp_path / name for name in ("here.h", "not yet", "more"))
    assert flags == (f"-isystem{later}", "-include", str(here), "-include", "vector", f"@{more}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-c", "use torchsmith-c++"),
        ("-o app", "torchsmith build -o"),
        ("-MF a.d", "tracks the headers itself"),
        ("-release", "--release"),
        ("--relase", "--release"),
        ("-isystem", "requires an argument"),
    ],
)
def test_what_cannot_be_meant_is_refused_with_the_next_step(text, message):
    with pytest.raises(click.UsageError) as refusal:
        given(f"main.cpp {text}", "run")
    assert message in refusal.value.format_message()
