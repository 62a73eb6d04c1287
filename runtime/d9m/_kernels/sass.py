"""Find floating-point atomics in machine code.

Disassembling a large library would take minutes. So `nvdisasm` is first shown one instruction for each opcode, which
tells us the opcodes that are atomic. After that it reads only those instructions, and the functions that swap.
"""

import bisect
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from d9m._kernels import flow, machine
from d9m._kernels.elf import Elf
from d9m._kernels.flow import Kind, Step

_WIDTH = 16  # The bytes in an instruction, from sm_70 on. Before that, instructions come in groups.
_ENTRY = 0x10  # Marks a kernel's symbol.
_BATCH = 4 << 20
_LOW_NIBBLE = bytes(byte & 0x0F for byte in range(256))
_BIT_3 = bytes(byte & 0x08 for byte in range(256))

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/[\s{]+(@!?\w+\s+)?([A-Z][\w.]*)([^;}\n]*)")
_ATOMIC = re.compile(r"(?:ATOM[GS]?|RED(?:G|S|AS)?|UBLKRED|UTMAREDG|SUATOM|SURED)\b")
_FLOAT = re.compile(r"\.(?:B?F16|F32|F64)")
_ROUNDING = re.compile(r"[FDH](?:ADD|MUL|FMA)2?(?:_32I|32I)?\b|FFMA")
_REGISTER = re.compile(r"\bU?R\d+")
_OPERAND = re.compile(r"(?:\[[^\]]*\]|[^,])+")

_mnemonics: dict[tuple[int, int], "Instruction"] = {}  # By generation and opcode.


class Instruction(NamedTuple):
    address: int
    conditional: bool
    opcode: str
    operands: str

    @property
    def is_atomic(self) -> bool:
        return bool(_ATOMIC.match(self.opcode))

    @property
    def is_swap(self) -> bool:
        return self.is_atomic and ".CAS" in self.opcode

    @property
    def adds_floats(self) -> bool:
        # A tensor reduction does not show its type.
        floats = _FLOAT.search(self.opcode) or self.opcode.startswith("UTMAREDG")
        return self.is_atomic and ".ADD" in self.opcode and bool(floats)

    @property
    def calls_pointer(self) -> bool:
        return self.opcode.startswith("CALL") and bool(_REGISTER.search(self.operands))


class Cubin:
    def __init__(self, data: bytes) -> None:
        elf = Elf(data)
        self.generation = elf.flags >> 8 & 0xFF if elf.abi_version >= 8 else elf.flags & 0xFF
        self.code = {each.name[6:]: elf.contents(each) for each in elf.sections if each.name.startswith(".text.")}
        symbols = elf.symbols()
        self.kernels = [each.name for each in symbols if each.other & _ENTRY and each.name in self.code]
        self.calls: dict[str, set[str]] = {name: set() for name in self.code}
        self.pointed_at: set[str] = set()
        for section, number in elf.references():
            if (symbol := symbols[number]).is_function and not symbol.other & _ENTRY:
                if section.name.startswith(".text."):
                    self.calls[section.name[6:]].add(symbol.name)
                elif section.name.startswith((".nv.global", ".nv.constant")):
                    self.pointed_at.add(symbol.name)


def suspects(cubins: Sequence[Cubin]) -> dict[str, str]:
    """The kernels that add floats atomically, each with the instruction that does it. All are of one generation."""
    generation = cubins[0].generation
    codes = list(dict.fromkeys(code for cubin in cubins for code in cubin.code.values()))
    notable = _notable(generation, codes) if generation >= 70 else _listings(generation, codes)

    evidence = {}
    for code, instructions in notable.items():
        if addition := next((each for each in instructions if each.adds_floats), None):
            evidence[code] = f"`{addition.opcode}`"
    swapping = [code for code in codes if code not in evidence and any(each.is_swap for each in notable[code])]
    for batch in _batches(swapping):
        for code, listing in _listings(generation, batch).items():
            if flow.accumulates_by_swapping(_steps(listing)):
                evidence[code] = flow.EMULATED

    result = {}
    for cubin in cubins:
        calls = {
            name: cubin.calls[name] | cubin.pointed_at
            if any(each.calls_pointer for each in notable[code])
            else cubin.calls[name]
            for name, code in cubin.code.items()
        }
        found = {name: evidence[code] for name, code in cubin.code.items() if code in evidence}
        result.update(flow.reached(cubin.kernels, calls, found))
    return result


def _notable(generation: int, codes: Sequence[bytes]) -> dict[bytes, list[Instruction]]:
    """Each function's atomics and calls."""
    samples, present = {}, {}
    for code in codes:
        opcodes = _opcodes(code)
        present[code] = set(opcodes)
        for opcode in present[code]:
            if opcode not in samples and (generation, opcode) not in _mnemonics:
                samples[opcode] = _instruction(code, opcodes.index(opcode))
    decoded = _listings(generation, samples.values())
    _mnemonics.update({(generation, opcode): decoded[sample][0] for opcode, sample in samples.items()})

    wanted = {
        opcode
        for opcode in set().union(*present.values())
        if (sample := _mnemonics[generation, opcode]).is_atomic or sample.calls_pointer
    }
    picked = {
        code: [_instruction(code, index) for index, opcode in enumerate(_opcodes(code)) if opcode in wanted]
        for code in codes
        if not wanted.isdisjoint(present[code])
    }
    decoded = _listings(generation, (each for instructions in picked.values() for each in instructions))
    return {code: [decoded[each][0] for each in picked.get(code, ())] for code in codes}


def _opcodes(code: bytes) -> list[int]:
    """An opcode is an instruction's lowest 12 bits, and bit 91."""
    packed = bytearray(len(code) // _WIDTH * 4)
    packed[0::4] = code[0::_WIDTH]
    packed[1::4] = code[1::_WIDTH].translate(_LOW_NIBBLE)
    packed[2::4] = code[11::_WIDTH].translate(_BIT_3)
    return list(memoryview(packed).cast("I"))


def _instruction(code: bytes, index: int) -> bytes:
    return code[index * _WIDTH : (index + 1) * _WIDTH]


def _batches(codes: Iterable[bytes]) -> Iterable[list[bytes]]:
    """A listing takes far more memory than its code."""
    batch: list[bytes] = []
    size = 0
    for code in codes:
        batch.append(code)
        size += len(code)
        if size > _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _listings(generation: int, pieces: Iterable[bytes]) -> Mapping[bytes, list[Instruction]]:
    """Disassemble the pieces in one run, since `nvdisasm` is slow to start."""
    distinct = list(dict.fromkeys(pieces))
    if not distinct:
        return {}
    with tempfile.TemporaryDirectory(prefix="d9m-") as folder:
        with open(os.path.join(folder, "code"), "wb") as file:
            file.writelines(distinct)
        # The `a` adds the instructions that only this generation has.
        architecture = f"SM{generation}{'a' if generation >= 90 else ''}"
        text = machine.run("nvdisasm", "--binary", architecture, "--no-dataflow", "code", folder=folder)
    lines = [Instruction(int(at, 16), bool(test), *rest) for at, test, *rest in _LINE.findall(text)]
    addresses = [each.address for each in lines]
    listings, start = {}, 0
    for piece in distinct:
        listing = lines[bisect.bisect_left(addresses, start) : bisect.bisect_left(addresses, start + len(piece))]
        if piece and (not listing or (generation >= 70 and len(listing) * _WIDTH != len(piece))):
            raise machine.Unreadable(f"`nvdisasm` did not list every instruction for sm_{generation}")
        listings[piece] = listing
        start += len(piece)
    return listings


def _steps(listing: Sequence[Instruction]) -> list[Step]:
    indices = {each.address: index for index, each in enumerate(listing)}
    return [_step(each, indices) for each in listing]


def _step(instruction: Instruction, indices: Mapping[int, int]) -> Step:
    _, conditional, opcode, text = instruction
    name, *modifiers = opcode.split(".")
    operands = [each.strip() for each in _OPERAND.findall(text)]
    if name in ("EXIT", "RET"):
        return Step(Kind.BRANCH, conditional=conditional)
    if name == "BRA":
        address = re.search(r"0x[0-9a-f]+\s*$", text)
        target = indices.get(int(address[0], 16), -1) if address else -1
        return Step(Kind.BRANCH, conditional=conditional or len(operands) > 1, target=target)

    values = [each for each in operands if not re.fullmatch(r"!?U?P[\dT]", each)]
    if not values or "SETP" in name or name.startswith(("ST", "RED", "CALL", "BAR", "WARPSYNC", "FCHK")):
        return Step(Kind.OTHER)
    double = name in ("DADD", "DMUL", "DFMA") or not {"64", "WIDE"}.isdisjoint(modifiers)
    width = 4 if "128" in modifiers else 2 if double else 1
    writes = [] if "[" in values[0] else _registers(values[0], width)
    if instruction.is_swap:
        return Step(Kind.SWAP, writes, _registers(values[-1], width), conditional, _registers(values[-2], width))
    if name.startswith(("LD", "ATOM")) and not name.startswith("LDC"):
        return Step(Kind.LOAD, writes, (), conditional)
    # The compiler moves and widens values by adding zero to them.
    rounds = _ROUNDING.match(name) and not any(re.fullmatch(r"-?RZ(\.\w+)*", each) for each in values[1:3])
    return Step(Kind.ROUND if rounds else Kind.OTHER, writes, _REGISTER.findall(",".join(values[1:])), conditional)


def _registers(operand: str, width: int) -> list[str]:
    """A wide value fills the named register and those after it."""
    match = re.match(r"(U?R)(\d+)", operand)
    return [f"{match[1]}{int(match[2]) + offset}" for offset in range(width)] if match else []
