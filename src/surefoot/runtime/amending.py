"""Puts into a compiled kernel the instructions that its source could only ask for, in comments."""

import re
import struct

from surefoot.errors import BundleError

_AMENDMENT = re.compile(r"// amend (.+) to (.+)\n((?:(?!.*(?:// amend|\bbra\b)|\$L__).*\n)*)")
# sm90's encodings, of 128 bits. CS2R SR_GLOBALTIMERLO, with its result's register:
_READ_TIMER = re.compile(rb"\x05\x78(.)\0{6}\x52\x01\0\0", re.DOTALL)
_LEPC, _REGISTER_AT, _OFFSET_AT, _OFFSET_BITS = 0x794E, 16, 24, 58
_LONGEST_STALL, _BARRIERS_AT = 15 << 105, 110


def amended_ptx(ptx: str) -> str:
    """A comment ``// amend PATTERN to REPLACEMENT`` changes the next match, which must come before any branch."""
    return _AMENDMENT.sub(_amended, ptx)


def amended_cubin(cubin: bytes, ptx: str) -> bytes:
    """See `kernels.own_code`."""
    if "// the kernel's address" not in ptx:
        return cubin
    timers = list(_READ_TIMER.finditer(cubin))
    if len(timers) != 1:
        raise BundleError(f"ptxas wrote {len(timers)} reads of the timer where one was expected")
    at, after, (register,) = timers[0].start(), timers[0].start() + 16, timers[0][1]
    offset = (_section_start(cubin, at) - after) % (1 << _OFFSET_BITS)
    barriers = int.from_bytes(cubin[at:after], "little") >> _BARRIERS_AT << _BARRIERS_AT
    lepc = _LEPC | register << _REGISTER_AT | offset << _OFFSET_AT | _LONGEST_STALL | barriers
    return cubin[:at] + lepc.to_bytes(16, "little") + cubin[after:]


def _amended(comment: re.Match[str]) -> str:
    pattern, replacement, code = comment.groups()
    code, found = re.subn(pattern, replacement, code, count=1)
    if not found:
        raise BundleError(f"Triton wrote no instruction like {pattern} where one was expected")
    return code


def _section_start(elf: bytes, place: int) -> int:
    table, entry_bytes, entries = struct.unpack_from("<Q10xHH", elf, 0x28)
    starts = (struct.unpack_from("<Q", elf, table + index * entry_bytes + 0x18)[0] for index in range(entries))
    return int(max(start for start in starts if start <= place))
