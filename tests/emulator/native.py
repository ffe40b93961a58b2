"""The ctypes side of harness.cpp."""

import functools
from ctypes import (
    CDLL,
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_void_p,
)

import lanefold._library

from tests.emulator import compiler


class Settings(Structure):
    _fields_ = (
        ("seed", c_int64),
        ("resident_blocks", c_int),
        ("multiprocessors", c_int),
        ("shrunk", c_bool),
        ("forward_progress", c_bool),
        ("counts_traffic", c_bool),
        ("checks_kernels", c_bool),
    )


class Installation(Structure):
    _fields_ = (("architecture", c_int), ("nvrtc_patch", c_int), ("has_driver", c_bool))


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64), ("tensor", c_void_p))


Buffers = Buffer * 10
Report = CFUNCTYPE(None, c_char_p, c_char_p, c_int64, c_int, c_int64, POINTER(c_int64 * 6))
HostCompiler = CFUNCTYPE(c_bool, c_char_p, c_char_p, c_char_p, c_char_p)
host_compiler = HostCompiler(lambda *texts: compiler.compile_kernel(*(t.decode() for t in texts)))

divert = CDLL(str(lanefold._library.PATH)).lanefold_divert_host_tensors
divert.argtypes = [c_void_p, c_void_p]


@functools.cache
def harness():
    library = CDLL(str(compiler.library()))
    for name, result, arguments in [
        (
            "create",
            c_void_p,
            [*[c_char_p] * 3, c_int, POINTER(Installation), c_bool, HostCompiler, Report],
        ),
        ("set_stream", None, [c_void_p, c_int64, c_bool]),
        ("replay", c_char_p, [c_void_p]),
        ("configure", None, [c_void_p, POINTER(Settings)]),
        ("run_source", c_char_p, [c_void_p, c_char_p, c_char_p, c_int64, c_int, Buffers, c_bool]),
        ("run_nvrtc", c_char_p, [c_char_p, c_char_p, c_char_p, c_int, c_char_p]),
    ]:
        function = getattr(library, f"emulator_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def check(message):
    if message is not None:
        raise RuntimeError(message.decode())
