"""Checks Metal source with no Metal compiler.

clang reads it as C++ for OpenCL, which has address spaces too, and refuses anything newer than
C++14. What Metal forbids besides is found in the tokens and in clang's syntax tree.
"""

import functools
import importlib.util
import json
import re
import subprocess
import tempfile
from pathlib import Path

from tests.emulator.translate import END_OF_LIBRARY

OPTIONS = [
    *("-x", "clcpp"),
    *("-cl-std=clc++2021", "-target", "spir64", "-cl-no-stdinc", "-nostdinc"),
    *("-isystem", Path(__file__).with_name("dialect_include")),
    *("-Werror=pre-c++17-compat", "-Werror=c++20-extensions", "-Werror=c++23-extensions"),
    *("-Wno-unknown-attributes", "-Wno-unknown-pragmas"),
]
FORBIDDEN_WORDS = (
    r"double|long\s+long|goto|new|delete|noexcept|virtual|try|throw|typeid|dynamic_cast|register"
    r"|thread_local|std\s*::|asm|vertex|fragment|main|__builtin_\w+"
)


class DialectError(Exception):
    pass


def zig():
    """The program of the ziglang package, which carries a whole clang."""
    return Path(importlib.util.find_spec("ziglang").origin).with_name("zig")


def _clang(*arguments, source=None):
    result = subprocess.run(
        [zig(), "clang", *OPTIONS, *arguments], input=source, capture_output=True, text=True
    )
    if result.returncode != 0:
        raise DialectError(result.stderr)
    return result.stdout


def _check_words(source):
    if not source.isascii():
        raise DialectError("torch passes source to Metal as ASCII")
    code = re.sub(r'//.*|"(?:[^"\\\n]|\\.)*"', "", source)
    if set(re.findall(r"#\s*include\s*(.*)", code)) - {"<metal_stdlib>"}:
        raise DialectError("only <metal_stdlib> can be included")
    if found := re.search(rf"\b({FORBIDDEN_WORDS})\b", code):
        raise DialectError(f"Metal has no {found[0]!r}")
    if found := re.search(r"(?<![\w.])(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?(?![\w.])", code):
        raise DialectError(f"{found[0]} is a double")


def _outermost(written):
    """A type without its template arguments and array bounds."""
    while (shorter := re.sub(r"\[[^][]*\]|<[^<>]*>", "", written)) != written:
        written = shorter
    return written


def _check_node(node, parent):
    kind, name = node.get("kind"), node.get("name", "")
    written = node.get("type", {}).get("qualType", "")
    if kind == "LambdaExpr":
        raise DialectError("Metal 3.1 has no lambdas")
    if node.get("bases"):
        raise DialectError(f"Metal has no inheritance, but {name} has a base")
    if node.get("isImplicit"):
        return
    typed = kind.endswith(("Decl", "CastExpr")) and kind != "ImplicitCastExpr"
    pointee = re.match(r"[^(*&]*(?=[*&])", _outermost(written))
    if typed and pointee and not re.search(r"__(global|local|constant|private)", pointee[0]):
        raise DialectError(f"{name or 'a cast'} ({written}) names no address space")
    lasting = node.get("storageClass") == "static" or parent in ("NamespaceDecl", None)
    if kind == "VarDecl" and lasting and "__constant" not in written:
        raise DialectError(f"{name} outlives a thread, so it must be in the constant space")
    for child in node.get("inner", []):
        if child:
            _check_node(child, kind)


@functools.cache
def check_library(source):
    """The slow half, which sees templates as they are written and so need not see each kernel.

    It returns a temporary folder in which the source is a precompiled header.
    """
    _check_words(source)
    dump = _clang("-fsyntax-only", "-Xclang", "-ast-dump=json", "-", source=source)
    for node in json.loads(dump)["inner"]:
        _check_node(node, None)
    folder = tempfile.TemporaryDirectory()
    header = Path(folder.name, "library.h")
    header.write_text(source)
    _clang("-c", "-Xclang", "-emit-pch", header, "-o", header.with_suffix(".pch"))
    return folder


def check(source):
    """Raises DialectError if Metal would refuse the source."""
    library, end, rest = source.partition(END_OF_LIBRARY)
    parsed = Path(check_library(library).name, "library.pch")
    _check_words(rest)
    _clang("-fsyntax-only", "-include-pch", parsed, "-", source=end + rest)
