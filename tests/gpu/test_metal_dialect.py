"""The dialect check, which every emulated Metal kernel goes through, catches each mistake."""

import pytest

from tests.emulator import dialect, translate
from tests.support.marks import needs_emulator

pytestmark = [needs_emulator, pytest.mark.slow]
PREAMBLE = "#include <metal_stdlib>\nstruct Pair { int a, b; };\n"


def test_a_template_is_checked_as_a_kernel_instantiates_it():
    library = PREAMBLE + "namespace lanefold { template <class T> void f(T p) { *p = 1; } }"
    library += translate.END_OF_LIBRARY
    dialect.check(library + "void g(device int* p) { f(p); }")
    with pytest.raises(dialect.DialectError, match="read-only"):
        dialect.check(library + "void g(constant int* p) { f(p); }")


def test_sound_source_passes():
    dialect.check(
        PREAMBLE
        + """
        constant int kLimit = 4;
        template <class T> struct Box { static constant constexpr int kSize = sizeof(T); };
        template <class T> void swap(thread T& a, threadgroup T& b) { const T c = a; a = b; b = c; }
        kernel void f(device Pair* out [[buffer(0)]], constant Pair& in [[buffer(1)]]) {
          threadgroup Pair shared;  // no double here
          Pair own{in.a + Box<Pair>::kSize, static_cast<int>(1.5F)};
          swap(own, shared);
          out[kLimit] = own;
        }"""
    )


@pytest.mark.parametrize(
    "mistake",
    [
        "void f(int* p) {}",
        "void f(const Pair& p) {}",
        "template <class T> void f(T& p) {}",
        "template <class T> struct S { const T* p; };",
        "void f(device int* p) { int* q = p; }",
        "int* f(device int* p) { return p; }",
        "void f(device int* p) { *reinterpret_cast<float*>(p) = 1; }",
        "void f(device int* p) { threadgroup int* q = p; }",
        "void g(thread int& x); void f(device int* p) { g(*p); }",
        "void f(constant int* p) { *p = 1; }",
        "void f() { threadgroup int shared[4]; }",
        "void f() { auto g = [] { return 1; }; }",
        "struct More : Pair {};",
        "template <class T> struct More : T {};",
        "template <int N> void f() { if constexpr (N > 0) {} }",
        "void f(Pair p) { auto [a, b] = p; }",
        "template <auto N> struct S {};",
        "namespace a::b {}",
        "template <class... T> int f(T... x) { return (x + ...); }",
        "static_assert(true);",
        "double f();",
        "float f(float x) { return x * 0.5; }",
        "long long f();",
        "int counter = 0;",
        "struct S { static constexpr int kSize = 4; };",
        "void f() { static int calls = 0; }",
        "void f(int thread) { int x = thread; }",
        "void f() { int half = 1; }",
        "void f() { int device = 1; }",
        "void f() { int kernel = 1; }",
        "void f() { goto end; end:; }",
        "void f() noexcept;",
        "long f(long x) { return metal::simd_shuffle(x, 0); }",
        "long f(Pair x) { return as_type<long>(x); }",
        "#include <cstdint>",
        "// a naïve comment",
    ],
)
def test_planted_mistake(mistake):
    with pytest.raises(dialect.DialectError):
        dialect.check(PREAMBLE + mistake)
