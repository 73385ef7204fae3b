"""A small program that prints a number from each of its inputs, and the ways in which those inputs can change."""

import os
import shlex
import shutil
from functools import partial

from support.miniature import write_tree

_LONG_AGO = 1_000_000_000
_MAIN = """\
#include "quoted.h"
#include <angled.h>
#include <sub/deep.h>
#include <vendored.h>
#include <from_cpath.h>
#include <from_cplus.h>
#if __has_include(<optional.h>)
#define OPTIONAL "present"
#else
#define OPTIONAL "absent"
#endif
#ifdef IS_PROJECT
#include "configured.h"
#else
#define CONFIGURED ""
#endif
extern "C" int printf(const char*, ...), other(), exact(), named(), flagged(), searched();
int main() {
  printf("source NUMBER %d headers %d %d %d %d %s ", other(), QUOTED, ANGLED, DEEP, VENDORED, OPTIONAL);
  printf("variables %d %d %d ", FROM_CPATH, FROM_CPLUS, FROM_RESPONSE);
  printf("libraries %d %d %d %d %s\\n", exact(), named(), flagged(), searched(), CONFIGURED);
}
"""
_LISTS = """\
cmake_minimum_required(VERSION 3.20)
project(app CXX)
option(CHOICE "" DEFAULT)
set(CACHED NUMBER CACHE STRING "")
file(GLOB plugins plugins/*.cpp)
file(GLOB_RECURSE nested nested/*.cpp)
file(READ version.txt VERSION)
if(EXISTS "${CMAKE_SOURCE_DIR}/marker")
  set(MARKED marked)
endif()
set(FROM_ENVIRONMENT "$ENV{APP_FLAVOUR}")
configure_file(configured.h.in configured.h)
add_library(part STATIC other.cpp)
add_executable(app main.cpp ${plugins} ${nested})
target_link_libraries(app part)
target_compile_definitions(app PRIVATE IS_PROJECT)
target_include_directories(app PRIVATE "${CMAKE_BINARY_DIR}")
"""
_HEADERS = ("quoted", "angled", "deep", "vendored", "from_cpath", "from_cplus")


class ChangingProgram:
    """Each new number has as many digits as the last, so that no change shows in a file's size."""

    def __init__(self, shell, spare, random, *, is_project):
        self.shell, self.folder, self.random, self.is_project = shell, shell.folder, random, is_project
        self._spare, self._count, self._choice = spare, 10_000, False
        spare.mkdir()
        names = ["main.cpp", "other.cpp", "second/quoted.h", "second/angled.h", "second/sub/deep.h", "flags.rsp"]
        names += ["vendor/vendored.h", "libs/libexact.a", "libs/libnamed.a", "libs/libflagged.a"]
        names += ["cpath a/from_cpath.h", "cpath b/from_cpath.h"]
        names += ["cplus a/from_cplus.h", "cplus b/from_cplus.h", "path a/libsearched.a", "path b/libsearched.a"]
        names += ["CMakeLists.txt", "version.txt", "configured.h.in"] * is_project
        write_tree(self.folder, {name: self._content(name) for name in names})
        for name in ("first", "early libs"):
            (self.folder / name).mkdir()
        library = shlex.quote(str(self.folder / "libs/libflagged.a"))
        shell.environment |= {
            "CPATH": str(self.folder / "cpath a"),
            "CPLUS_INCLUDE_PATH": str(self.folder / "cplus a"),
            "LIBRARY_PATH": str(self.folder / "path a"),
            "CXXFLAGS": f'"@{self.folder / "flags.rsp"}"',
            "LDFLAGS": f"-Wl,-u,flagged {library}",
        }
        self.arguments = [*(() if is_project else ("main.cpp", "other.cpp")), "-Ifirst", "-Isecond", "-isystemvendor"]
        self.arguments += ["-L", "early libs", "-Llibs", "-l:libexact.a", "-lnamed", "-lsearched"]

    def changes(self, *, of_variables=True):
        """By name. Each makes the program print something else."""
        ways = (self._edit, self._move_in_older, self._copy_with_times, self._link_elsewhere)
        changes = {way.__name__[1:]: partial(self._replace_any, way) for way in ways}
        changes |= {
            "swapped folder": self._swap_folder,
            "response file": partial(self._replace, "flags.rsp"),
            "shadowing header": partial(self._toggle, "first/angled.h", "first/sub/deep.h"),
            "header beside the source": partial(self._toggle, "quoted.h"),
            "__has_include": self._toggle_optional,
            "shadowing library": partial(self._toggle, "early libs/libnamed.a"),
            "library of -l:": partial(self._replace, "libs/libexact.a"),
            "library of -L -l": lambda: self._replace(self._first_of("early libs/libnamed.a", "libs/libnamed.a")),
            "library of LDFLAGS": partial(self._replace, "libs/libflagged.a"),
            "library of LIBRARY_PATH": lambda: self._replace(f"{self.shell.environment['LIBRARY_PATH']}/libsearched.a"),
        }
        if of_variables:
            changes |= {name: partial(self._switch, name) for name in ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")}
        if self.is_project:
            changes |= {
                "glob": partial(self._toggle, "plugins/a.cpp", "plugins/b.cpp"),
                "recursive glob": partial(self._toggle, "nested/c.cpp", "nested/x/d.cpp", "nested/y/z/e.cpp"),
                "new default": self._new_default,
                "file that CMake reads": lambda: self._replace(self.random.choice(["version.txt", "configured.h.in"])),
                "if(EXISTS)": partial(self._toggle, "marker"),
            }
        if self.is_project and of_variables:
            changes["$ENV"] = lambda: self.shell.environment.update(APP_FLAVOUR=self._number())
        return changes

    def _number(self):
        self._count += 1
        return str(self._count)

    def _content(self, name):
        path, number = self.folder / name, self._number()
        if path.suffix == ".a":
            text = f"int {path.stem[3:]}(void) {{ return {number}; }}"
            script = "gcc -xc -c - -o f.o && rm -f f.a && ar rc f.a f.o"
            self.shell("sh", "-c", script, stdin=text, cwd=self._spare)
            return (self._spare / "f.a").read_bytes()
        known = {
            "main.cpp": _MAIN,
            "other.cpp": 'extern "C" int other() { return NUMBER; }',
            "flags.rsp": "-DFROM_RESPONSE=NUMBER",
            "CMakeLists.txt": _LISTS.replace("DEFAULT", "YES" if self._choice else "OFF"),
            "version.txt": "NUMBER",
            "configured.h.in": '#define CONFIGURED "NUMBER @CHOICE@ @CACHED@ @VERSION@ @MARKED@ @FROM_ENVIRONMENT@"',
            **{f"{header}.h": f"#define {header.upper()} NUMBER\n" for header in _HEADERS},
        }
        plugin = 'extern "C" int puts(const char*);\nstatic int said = puts("plugin NUMBER");'
        return known.get(path.name, plugin if path.suffix == ".cpp" else "").replace("NUMBER", number).encode()

    def _first_of(self, *names):
        return next(name for name in names if (self.folder / name).exists())

    def _replace_any(self, way):
        headers = [self._first_of("quoted.h", "second/quoted.h"), self._first_of("first/angled.h", "second/angled.h")]
        self._replace(self.random.choice(["main.cpp", "other.cpp", "vendor/vendored.h", *headers]), way)

    def _replace(self, name, way=None):
        way = way or self.random.choice([self._edit, self._move_in_older, self._copy_with_times, self._link_elsewhere])
        way(self.folder / name, self._content(name))

    def _old_file(self, content):
        (path := self._spare / self._number()).write_bytes(content)
        os.utime(path, (_LONG_AGO, _LONG_AGO))
        return path

    def _edit(self, path, content):
        path.write_bytes(content)

    def _move_in_older(self, path, content):
        self._old_file(content).replace(path)

    def _copy_with_times(self, path, content):
        """Size, time and inode all stay."""
        before = path.stat()
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _link_elsewhere(self, path, content):
        (link := self._spare / "link").symlink_to(self._old_file(content))
        link.replace(path)

    def _swap_folder(self):
        (new := self._spare / self._number()).mkdir()
        self._old_file(self._content("vendored.h")).replace(new / "vendored.h")
        (self.folder / "vendor").rename(self._spare / self._number())
        if self.random.random() < 0.5:
            new.rename(self.folder / "vendor")
        else:
            (self.folder / "vendor").symlink_to(new)

    def _toggle(self, *names):
        """A folder comes and goes with its only file."""
        path = self.folder / (name := self.random.choice(names))
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._old_file(self._content(name)).replace(path)
        elif name.count("/") > 1:
            shutil.rmtree(path.parent)
        else:
            path.unlink()

    def _toggle_optional(self):
        places = [f"{folder}/optional.h" for folder in ("first", "second")]
        self._toggle(*([name for name in places if (self.folder / name).exists()] or places))

    def _switch(self, variable):
        value = self.shell.environment[variable]
        self.shell.environment[variable] = value[:-1] + {"a": "b", "b": "a"}[value[-1]]

    def _new_default(self):
        self._choice = not self._choice
        self._replace("CMakeLists.txt")
