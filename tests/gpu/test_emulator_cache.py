"""An emulated kernel is compiled again after an edit that can change it, and after no other."""

import functools

import lanefold
import pytest
import torch

from tests.emulator import compiler, dependencies, emulate
from tests.support.marks import needs_emulator

LIBRARY = """
#define SCALE 2
#define PASTED(n) helper##n
namespace space {
enum { kLimit = 3 };
template <class T> struct Traits { static constexpr int kSize = 4; };
template <class T> struct Used { int field = SCALE; };
template <class T> struct Unused { int other = 5; };
template <class T> using Same = Used<T>;
template <class T> struct Traits<Used<T>> { static constexpr int kSize = 6; };
template <class T> struct Traits<Same<T*>> { static constexpr int kSize = 7; };
template <class T> struct Traits<Unused<T>> { static constexpr int kSize = 8; };
template <class T> int operator+(Used<T>, int) { return 9; }
template <class T> int* begin(Used<T>) { return find(10); }
inline int helper1() { return 11; }
inline int twice(int) { return 12; }
inline int twice(float) { return 13; }
inline int idle() { return 14; }
inline int packs() {
#pragma pack(1)
}
struct Table {
  using First = Used<char[15]>;
  using Second = Unused<char[16]>;
  static constexpr int kSize = Traits<char[17]>::kSize;
};
}
"""
KERNEL = "int kernel(Table::First x) { return twice(x + SCALE) + PASTED(1)(); }"


def changes_what_is_used(old, new):
    assert LIBRARY.count(old) == 1
    before, after = map(dependencies.Library, (LIBRARY, LIBRARY.replace(old, new)))
    return before.used_by(KERNEL) != after.used_by(KERNEL)


@pytest.mark.parametrize(
    "old",
    [
        *("SCALE 2", "= 3", "= 4", "field", "= 6", "= 7", "return 9", "(10", "return 11"),
        *("return 12", "return 13", "pack(1", "[15", "[17", "namespace space"),
    ],
)
def test_an_edit_that_a_kernel_can_see_counts(old):
    assert changes_what_is_used(old, f"{old}0")


@pytest.mark.parametrize("old", ["= 5", "= 8", "return 14", "[16"])
def test_an_edit_that_a_kernel_cannot_see_does_not_count(old):
    assert not changes_what_is_used(old, f"{old}0")


def test_tokens_leave_out_only_comments_and_layout():
    assert dependencies.tokens("a /* b */+\n  c; // d") == dependencies.tokens("a+c;")
    for one, other in [("a - -b", "a--b"), ('"a //b"', '"a //c"'), ("#if a\nb", "#if a b")]:
        assert dependencies.tokens(one) != dependencies.tokens(other)


@functools.cache
def launch_of_a_sum(platform):
    with emulate(platform, executes=False) as gpu:
        lanefold.sum(torch.ones(100, dtype=torch.int64))
    return gpu.launches[0]


def edited(platform, *edits):
    """The arguments that build a sum. Each edit adds its text behind a part of the source."""
    launch = launch_of_a_sum(platform)
    source = launch.source
    for part, added in edits:
        assert part in source
        source = source.replace(part, part + added)
    return platform, source, launch.name


def built(*edits):
    return compiler.build_kernel(*edited("cuda", *edits))


@needs_emulator
@pytest.mark.slow
def test_a_kernel_outlives_edits_to_comments_other_monoids_and_scans():
    member = " struct Added;"
    edits = [("struct Sum {", " // A remark.\n\n"), ("struct Welford {", member)]
    assert built(*edits, ("struct Scan {", member)) == built()
    assert built(("struct Sum {", member)) != built()


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "edit", "cause"),
    [
        # The sum does not use this alias, which is wrong only once its struct is instantiated.
        ("cuda", ("using Logsumexp = ", "typename T::Absent; using Spare = "), "Absent"),
        ("metal", ("struct Sum {", " // \N{GREEK CAPITAL LETTER SIGMA}\n"), "ASCII"),
    ],
    ids=["an unused alias", "a comment"],
)
def test_a_kept_kernel_hides_no_error(platform, edit, cause, tmp_path):
    assert compiler.compile_kernel(*edited(platform), tmp_path / "kernel")
    assert not compiler.compile_kernel(*edited(platform, edit), tmp_path / "log")
    assert cause in (tmp_path / "log").read_text()
