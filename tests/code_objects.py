"""AMD code objects: compiling many sources at once, and reading their metadata."""

import re

from tilewright.target.compilers import find_compiler

ARCHITECTURES = ("gfx90a", "gfx942", "gfx1100", "gfx1201")


def metadata(code, key):
    """An integer field of each kernel. The metadata is MessagePack, where the value follows its key."""
    widths = {0xCC: 1, 0xCD: 2, 0xCE: 4}
    starts = [match.end() for match in re.finditer(re.escape(key.encode()), code)]
    return [
        int.from_bytes(code[at + 1 : at + 1 + widths[code[at]]], "big") if code[at] > 127 else code[at] for at in starts
    ]


def compile_together(sources):
    """Raises unless every source compiles for every architecture, or for its own if it uses matrix cores.

    Starting hiprtc is slow, hence one unit.
    """
    for arch in ARCHITECTURES:
        unit = b"".join(
            b"namespace unit%d {\n%s}\n" % (number, source.replace(b'extern "C" ', b""))
            for number, (source, own) in enumerate(sources.items())
            if own == arch or b"__builtin_amdgcn" not in source
        )
        code = find_compiler("rocm").compile(unit, arch)
        assert len(metadata(code, ".max_flat_workgroup_size")) == unit.count(b"__global__")
