"""Which bodies an outline loses, and which of a program's declarations a library's templates could pick."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchsmith.accelerate.headers.declarations import declarations_in
from torchsmith.accelerate.headers.order import seen_by_the_headers
from torchsmith.accelerate.headers.outline import outline_of
from torchsmith.accelerate.headers.overloads import reaching_declaration
from torchsmith.accelerate.headers.preprocessed import Segment, identifiers_in, path_of
from torchsmith.accelerate.headers.scan import HeaderScan
from torchsmith.accelerate.headers.scope import global_scope_of, unqualified_calls

TORCH = (path_of(b"/sdk/torch/a.h").removesuffix("a.h"),)
CUT = {
    "inline int f() { return '}'; }": "inline int f() ;",
    'namespace a::b { inline ptr f() { g(R"x(})x"); } }': "namespace a::b { inline ptr f() ; }",
    "struct S { S(int a) : x{a}, y(1) {} int x{0}, y; };": "struct S { inline S(int a) ; int x{0}, y; };",
    "class S { public: [[nodiscard]] virtual bool operator()(int) const { return 1'0; } };": (
        "class S { public: [[nodiscard]] inline virtual bool operator()(int) const ; };"
    ),
    "struct S { int f(); }; inline int S::f() { return 1; } int x;": "struct S { int f(); }; int x;",
    "struct S { auto f() -> decltype(*this) { return *this; } };": "struct S { inline auto f() -> decltype(*this) ; };",
    'extern "C" inline int f() { return 1; }': 'extern "C" inline int f() ;',
    "inline void f() {\n#pragma GCC diagnostic push\n}": "inline void f() ; #pragma GCC diagnostic push",
    "template <> struct H<int> { int f() { return 1; } };": "template <> struct H<int> { inline int f() ; };",
    "template <> inline int S::to<int>() && { return 1; }": "template <> inline int S::to<int>() && ;",
}
KEPT = [
    "template <class T> inline T f() { return {}; }",
    "template <class T> struct S { int f() { return 1; } };",
    "constexpr int f() { return 1; }",
    "inline auto f() { return 1; }",
    "inline auto f() -> decltype(auto) { return 1; }",
    "template <> template <class T> inline int H<int>::f() { return 1; }",
    "inline int f(auto x) { return x; }",
    "static inline int f() { return 1; }",
    "int f() { return 1; }",
    "namespace a { static int f(); inline int f() { return 1; } }",
    "extern inline int f() { return 1; }",
    "namespace { inline int f() { return 1; } }",
    "__attribute__((always_inline)) inline int f() { return 1; }",
    "struct S { friend bool operator==(S, S) { return true; } };",
    "struct S { virtual ~S(); }; inline S::~S() {}",
    "struct S { int f(int); }; inline int S::f(int a = 1) { return a; }",
    "inline void f() {\n#pragma omp parallel\n{} }",
    "inline int x = [] { return 1; }();",
    "inline void* operator new(size_t, void* place) { return place; }",
]


def outlined(code, path="/sdk/torch/a.h", *, is_optimised=False):
    return outline_of(f'# 1 "{path}"\n{code}', TORCH, is_optimised=is_optimised).partition("\n")[2]


def as_numbered(outline):
    """Each line by the number that the compiler gives it."""
    lines, number = {}, 1
    for line in outline.split("\n"):
        lines[number], number = line, int(line[6:]) if line.startswith("#line ") else number + 1
    return lines


@pytest.mark.parametrize("code", CUT)
def test_an_ordinary_inline_function_loses_its_body(code):
    assert outlined(code).replace("#line 1", "").split() == CUT[code].split()
    assert outlined(code, "/usr/include/a.h") == code


@pytest.mark.parametrize("code", KEPT)
def test_a_body_that_the_compiler_needs_stays(code):
    assert outlined(code) == code


def test_an_optimised_build_keeps_small_bodies_and_arithmetic():
    long = "{ " + "x = x * x + 1; " * 20 + "return x; }"
    codes = ["inline int f(int x) { return x; }", f"inline float f(int x) {long}", f"inline int f(int x) {long}"]
    assert [outlined(code, is_optimised=True) == code for code in codes] == [True, True, False]


@pytest.mark.parametrize(
    ("code", "path", "stays"),
    [
        ("struct S { Sizes sizes() const { return impl_->sizes(); } };", "ATen/core/TensorBase.h", True),
        ("struct Half { Half(Bits bits) : x(bits) {} };", "headeronly/Half.h", True),
        ("struct Options { Options(Sizes sizes) : sizes_(sizes) {} };", "nn/options.h", False),
        ("inline Tensor add(Tensor a) { return _ops::add::call(a); }", "ATen/ops/add.h", False),
        ("inline bool equal(Tensor a) { return _ops::equal::call(a); }", "ATen/ops/equal.h", False),
    ],
)
def test_an_optimised_build_keeps_only_the_small_bodies_that_loops_call(code, path, stays):
    assert (outlined(code, f"/sdk/torch/{path}", is_optimised=True) == code) == stays


@given(st.lists(st.sampled_from([*CUT, *KEPT])), st.sampled_from([" ", "\n", "\n\n  "]))
def test_what_follows_a_body_stays_on_its_line(codes, space):
    code = "\n".join(codes).replace("{ ", "{" + space) + "\n  int last;"
    assert as_numbered(outlined(code))[code.count("\n") + 1] == "  int last;"


@given(st.lists(st.sampled_from([*"(){}[]<>;:=,'\"\n ", "::", "template", "class", "operator", "using", "enum", "f"])))
def test_text_that_does_not_compile_ends_with_no_exception(words):
    text = " ".join(words)
    assert all(one.tokens or one.body for one in declarations_in(text))
    assert isinstance(reaching(text), str)


C_HEADER = b"""\
extern "C" { struct timespec { long seconds; }; typedef struct { int x; } div_t; typedef unsigned long size_t;
double round(double); }
"""
STANDARD = b"namespace std { template <class T> void reverse(T a, T b) { swap(*a, *b); } struct hash; operator }"
OF_TORCH = b"namespace at { struct Tensor; struct Key; void print(Tensor); namespace native { void forward(); } }"
LIBRARIES = [
    Segment("/usr/include/time.h", 1, True, C_HEADER),
    Segment("/usr/include/c++/12/algorithm", 1, True, STANDARD),
    Segment(f"{TORCH[0]}a.h", 1, True, OF_TORCH),
]
WORDS = "\n".join(["", *identifiers_in(C_HEADER + STANDARD + OF_TORCH), "catch", ""])
SCAN = HeaderScan("", "", WORDS, WORDS, "", {}, "", global_scope_of(LIBRARIES), "")


def own(code):
    return [Segment("/main.cpp", 1, False, code.encode())]


def reaching(code):
    return reaching_declaration(own(code), SCAN)


@pytest.mark.parametrize(
    "code",
    [
        "void swap(timespec&, timespec&);",
        "void swap(div_t& a, div_t& b) {}",
        "using Time = timespec; void swap(Time&, Time&);",
        "template <class T> void swap(T&, T&);",
        "inline namespace v1 { void swap(timespec&, timespec&); }",
        "namespace mine { void swap(timespec&, timespec&); } using mine::swap;",
        "bool operator<(const timespec&, const timespec&);",
        "namespace std { bool operator<(const vector<int>&, const vector<int>&); }",
        "namespace at::native { void forward(int); }",
        "namespace at { class Tensor; void print(Tensor, int); }",
        "namespace mine { struct Key {}; } namespace std { void swap(at::Key&, at::Key&); }",
        "template <> struct std::hash<at::Tensor> {};",
        "using namespace std; template <class T> struct hash<vector<T>> {};",
        "template <> void std::reverse<int*>(int*, int*) {}",
        "template class std::vector<int>;",
        "template <> constexpr bool std::enabled<int> = true;",
    ],
)
def test_a_declaration_for_the_libraries_own_types_can_reach_them(code):
    assert reaching(code)


@pytest.mark.parametrize(
    "code",
    [
        "struct Key {}; void swap(Key&, Key&); template <> struct std::hash<Key> {};",
        "namespace mine { enum class Key {}; } namespace std { void swap(mine::Key&, mine::Key&); }",
        "struct Mine { void swap(timespec&); }; void Mine::swap(timespec&) {}",
        "template <class T> struct Box {}; template <> struct Box<int> {};",
        "template <class T> T zero(); template <> int zero<int>() { return 0; }",
        "namespace mine { template <class T> void swap(T&, T&); }",
        "namespace at::mine { void forward(int); }",
        "template <class T> void print(const T&);",
        "at::Tensor forward(at::Tensor, size_t);",
        "void sleep_for(timespec);",
        "int main() try {} catch (const timespec&) {}",
        "template <class T> std::vector<T> cache;",
        "extern template class std::vector<int>;",
        "struct Mine {}; template class std::vector<Mine>; template <class T> void f(T); template void f(int);",
        "namespace native { void forward(int); }",
        "template <class T> void reverse(const T&);",
    ],
)
def test_other_declarations_cannot(code):
    assert reaching(code) == ""


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("using namespace std;", "`using namespace std`"),
        ("float round(float);", "an overload of round"),
        ("int operator+(std::string, int);", "an operator"),
        ("struct Mine {}; Mine round(Mine); namespace mine { using namespace std; float round(float); }", ""),
    ],
)
def test_what_the_headers_would_see_of_the_code_above_them(code, found):
    assert seen_by_the_headers(own(code), SCAN) == found


def test_a_call_is_found_wherever_it_stands():
    text = "if (a(b(1)) > c (2)) x[d()] = y.e() + y->f() + std::g() + T<int>::h() % ::i(); else j();"
    assert unqualified_calls(text) == {"if", *"abcdij"}
