"""Rewrites the few things in a kernel's source that no header can stand in for."""

import os
import re

END_OF_LIBRARY = "\nusing namespace lanefold;\n"
PTX = re.compile(r'asm(?: volatile)?\("([\w.]+) ?([^"]*);"(.*?)\);', re.DOTALL)
METAL_ENTRY = re.compile(r"kernel void (\w+)\((.*?\]\])\)", re.DOTALL)
METAL_INPUTS = {
    "threadgroup_position_in_grid": "uint2{0, emulator_block()}",
    "simdgroup_index_in_threadgroup": "emulator_thread() / 32",
    "thread_index_in_simdgroup": "emulator_thread() % 32",
}


def _ptx_call(ptx):
    """A line of PTX as a call of its stand-in, with the operands in the instruction's order."""
    operands = re.findall(r'"[=+]?\w"\(((?:[^()]|\([^()]*\))+)\)', ptx[3])
    arguments = [operands[int(number)] for number in re.findall(r"%(\d)", ptx[2])]
    return f"ptx_{ptx[1].replace('.', '_')}({', '.join(arguments)});"


def cuda(source, name):
    """The source for the host compiler, and its further flags."""
    call = f"static void emulated_call(void** parameters) {{ emulator_call({name}, parameters); }}"
    source = f'#include "cuda_intrinsics.h"\n{PTX.sub(_ptx_call, source)}'
    return f"{source}\n{call}\nEMULATOR_EXPORT({name})\n", ["-I."]


def metal(source, _name):
    """Likewise. Each argument of the entry point gets what its attribute asks for."""
    name, parameters = METAL_ENTRY.findall(source)[-1]
    if macro := re.search(r"\nLF_ENTRY\((\w+), \w+, (\w+)\)", source):
        name, parameters = macro[1], re.sub(r"\bC\b", macro[2], parameters.replace("\\", ""))
        slots = re.findall(r"X\((\d+)\)", re.findall(r"#define LF_SLOTS\(X\)(.*)", source)[0])
        buffers = "".join(f"device u8* buffer [[buffer({slot})]], " for slot in slots)
        parameters = parameters.replace("LF_SLOTS(LF_PARAMETER)", buffers)
    arguments = []
    for kind, attribute in re.findall(r"([^,]+?)\w+\s+\[\[(.+?)\]\]", parameters):
        slot = re.fullmatch(r"buffer\((\d+)\)", attribute)
        arguments.append(
            f"EmulatorArgument<{kind}>(slots + {slot[1]}).get()"
            if slot
            else METAL_INPUTS[attribute]
        )
    call = f"static void emulated_call(void** slots) {{ {name}({', '.join(arguments)}); }}"

    fast = os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0"
    fast &= "#pragma METAL fp math_mode(safe)" not in source
    source = re.sub(
        r"threadgroup (?<!\wthreadgroup )(?=[\w:<> ]+(\[\w+\])?;)", "EMULATOR_SHARED ", source
    )
    return f"{source}\n{call}\nEMULATOR_EXPORT({name})\n", [
        "-Imetal_include",
        *["-ffast-math"] * fast,
    ]
