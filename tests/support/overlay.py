"""The source of a small libtorch, and edits to it that `source try` must refuse or take."""

HEADER = """\
#define API __attribute__((visibility("default")))
namespace at {
API int shown(int);
API int through_hidden(int);
API void enrol(const char*);
int hidden(int);
int by_address(int);
int counted();
extern const int table[2];
template <class T> API T scaled(T);
struct Enrolment { Enrolment(const char* name) { enrol(name); } };
struct Shape { virtual int sides(); };
namespace native {
template <class T> struct DispatchStub { static API int (*DEFAULT)(); };
struct add_stub;
}
}
"""
EDITED = "aten/src/ATen/Edited.cpp"
SOURCE = """\
#include "Edited.h"
namespace at {
static Enrolment first("first");
static Enrolment second("second");
static int calls;
static int factor() { return 2; }
static int kernel() { return 1; }
template <> API decltype(&kernel) native::DispatchStub<native::add_stub>::DEFAULT = kernel;
const int table[2] = {5, 6};
__attribute__((noinline)) int helper(int x) { return x + 10; }
int shown(int x) { return helper(x) + 100; }
int hidden(int x) {
  if (x < 0) throw __LINE__;
  try { enrol("hidden"); } catch (int) { return 0; }
  return x * factor() + shown(0);
}
int by_address(int x) { return x + 3; }
int counted() { return ++calls; }
int Shape::sides() { return 4; }
template <class T> T scaled(T x) { return x * 7; }
template API long scaled(long);
API int spare(int x) { return x; }
}
"""
OTHER = """\
#include "Edited.h"
API const char* flags = "-O2 -fvisibility-inlines-hidden";
namespace at {
void enrol(const char*) {}
int (*volatile pointer)(int) = by_address;
int through_hidden(int x) {
  Shape* volatile shape = new Shape;
  return hidden(x) + pointer(x) + table[x] + counted() + shape->sides();
}
}
"""
MAIN = f'#include "{EDITED[:-3]}h"\n#include <cstdio>\n'
MAIN += 'int main() { printf("%d %d", at::shown(1), at::through_hidden(1)); }\n'
SPARE = "API int spare(int x) { return x; }\n"
SHOWN = ("+ 100", "+ 200")

REFUSED = {
    "deleted": ((SPARE, ""), r"no longer defines at::spare\(int\)"),
    "renamed": (("spare", "extra"), r"no longer defines at::spare\(int\)"),
    "other parameters": (("spare(int", "spare(long"), r"no longer defines at::spare\(int\)"),
    "static": (("API int spare", "static int spare"), r"no longer defines at::spare\(int\)"),
    "hidden": (("API int spare", "int spare"), r"no longer exports at::spare\(int\)"),
    "instantiation": (("template API long scaled(long);", ""), "no longer defines long at::scaled<long>"),
    "kernel": (("template <> API", "// "), "no longer defines the kernel of add_stub"),
    "registration": (('static Enrolment second("second");', ""), "the registration at::second,"),
    "registered key": (('"second"', '"third"'), "the registration at::second,"),
    "unexported and deleted": (("int by_address", "int other"), r"no longer defines at::by_address\(int\)"),
    "unexported": (("x * factor()", "x + factor()"), r"changes at::hidden\(int\),"),
    "its static callee": (("return 2;", "return 3;"), r"changes at::hidden\(int\),"),
    "its text": (('enrol("hidden")', 'enrol("hiding")'), r"changes at::hidden\(int\),"),
    "its handler": (("catch (int)", "catch (unsigned)"), r"changes at::hidden\(int\),"),
    "called through a pointer": (("x + 3", "x + 4"), r"changes at::by_address\(int\),"),
    "first value": (("static int calls;", "static int calls = shown(1);"), r"changes at::counted\(\),"),
    "virtual": (("return 4;", "return 5;"), r"changes .*at::Shape"),
    "table": (("{5, 6}", "{5, 7}"), "changes at::table,"),
    "file": ((SOURCE, ""), "no longer defines at::Shape::sides"),
}

MOVED = "aten/src/ATen/Moved.cpp"
SOUND = {
    "new lines": (("namespace at {", "\n\nnamespace at {"), {}),
    "own helper renamed": (("helper", "aide"), {}),
    "own helper made static": (("__attribute__((noinline))", "static"), {}),
    "own helper changed": (("x + 10;", "10 + x * x;"), {}),
    "static callee renamed": (("factor", "times"), {}),
    "registration renamed": (("Enrolment second", "Enrolment last"), {}),
    "new overload": ((SPARE, f"{SPARE}int enrol(long) {{ return 0; }}\n"), {}),
    "new text": (("static int calls;", 'static int calls;\nconst char* text() { return "text"; }'), {}),
    "moved": ((SPARE, ""), {MOVED: f'#include "Edited.h"\nnamespace at {{ {SPARE} }}'}),
    "file renamed": ((SOURCE.replace(*SHOWN), ""), {MOVED: SOURCE.replace(*SHOWN)}),
}
