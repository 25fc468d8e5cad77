"""Reads machine code for the fault of ptxas 12.8 that `backends/triton/compat.py` describes."""

import re
import subprocess
from tempfile import NamedTemporaryFile

import triton

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(\S+)\s*([^;]*);")


def disassemble(kernel):
    with NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)


def unset_registers(sass):
    """The uniform registers that are read before any earlier instruction has written them."""
    written, unset = set(), set()
    for opcode, text in _INSTRUCTION.findall(sass):
        operands = [each for each in text.replace(" ", "").split(",") if not re.fullmatch(r"!?U?P\w", each)] or [""]
        target = re.fullmatch(r"UR(\d+)", operands[0]) if not opcode.startswith(("UISETP", "BRX")) else None
        for operand in operands[bool(target) :]:
            # `gdesc` names four registers, of which the last two describe the second matrix.
            offset = 2 if operand.startswith("gdesc") else 0
            unset |= {int(n) + offset for n in re.findall(r"UR(\d+)", operand)} - written
        if target:
            width = 4 if ".128" in opcode else 2 if ".64" in opcode or ".WIDE" in opcode else 1
            written |= set(range(int(target[1]), int(target[1]) + width))
    return sorted(unset)
