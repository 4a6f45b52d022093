"""A program that compiles HIP source from its input to a code object on its output: hiprtc.py LIBRARY ARCH."""

import ctypes
import sys


def main(library: str, arch: str) -> None:
    try:
        hiprtc = ctypes.CDLL(library)
    except OSError as error:
        sys.exit(str(error))
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(hiprtc, f"hiprtcGet{what}")(program, content)
        return content.raw

    if hiprtc.hiprtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"kernels.hip", 0, None, None):
        sys.exit("hiprtcCreateProgram failed")
    options = [f"--offload-arch={arch}".encode(), b"-std=c++17", b"-O3", b"-w", b"-ffp-contract=off"]
    if hiprtc.hiprtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
    sys.stdout.buffer.write(fetch("Code"))


if __name__ == "__main__":
    main(*sys.argv[1:])
