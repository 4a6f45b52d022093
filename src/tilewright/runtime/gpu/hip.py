"""The part of HIP's C interface that we use."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.gpu.launches import DriverError

MAJOR_VERSIONS = (6, 7)
OUT_OF_MEMORY, NO_DEVICE = 2, 100
ATTRIBUTES = {
    "MaxBlockDimX": 26,
    "MaxBlockDimY": 27,
    "MaxBlockDimZ": 28,
    "MaxGridDimX": 29,
    "MaxGridDimY": 30,
    "MaxGridDimZ": 31,
    "MaxThreadsPerBlock": 56,
    "MultiprocessorCount": 63,
    "MaxSharedMemoryPerBlock": 74,
    "WarpSize": 87,
}


class Properties(ctypes.Structure):
    """hipDeviceProp_tR0600, with only the fields that no attribute gives."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("_identifiers", ctypes.c_char * 32),
        ("totalGlobalMem", c_size_t),
        ("_limits", ctypes.c_char * 864),
        ("gcnArchName", ctypes.c_char * 256),
        ("_rest", ctypes.c_char * 56),
    )


# For each function, the type of the result that it writes through its first parameter, and its other parameters.
FUNCTIONS: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "hipRuntimeGetVersion": (c_int, ()),
    "hipGetDeviceCount": (c_int, ()),
    "hipGetDevicePropertiesR0600": (Properties, (c_int,)),
    "hipDeviceGetAttribute": (c_int, (c_int, c_int)),
    "hipGetDevice": (c_int, ()),
    "hipSetDevice": (None, (c_int,)),
    "hipGetLastError": (None, ()),
    "hipMalloc": (c_void_p, (c_size_t,)),
    "hipFree": (None, (c_void_p,)),
    "hipMemcpyHtoD": (None, (c_void_p, c_void_p, c_size_t)),
    "hipMemcpyDtoH": (None, (c_void_p, c_void_p, c_size_t)),
    "hipMemcpyDtoDAsync": (None, (c_void_p, c_void_p, c_size_t, c_void_p)),
    "hipModuleLoadData": (c_void_p, (c_char_p,)),
    "hipModuleUnload": (None, (c_void_p,)),
    "hipModuleGetFunction": (c_void_p, (c_void_p, c_char_p)),
    "hipModuleLaunchKernel": (None, (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)),
    "hipDeviceSynchronize": (None, ()),
    "hipEventCreate": (c_void_p, ()),
    "hipEventRecord": (None, (c_void_p, c_void_p)),
    "hipEventSynchronize": (None, (c_void_p,)),
    "hipEventElapsedTime": (c_float, (c_void_p, c_void_p)),
    "hipEventDestroy": (None, (c_void_p,)),
}


def find_library(name: str) -> str:
    """One of ROCm's libraries: under ROCM_PATH, in ROCm's usual folder, or known to the system."""
    path = Path(os.environ.get("ROCM_PATH") or "/opt/rocm") / "lib" / f"lib{name}.so"
    found = str(path) if path.exists() else ctypes.util.find_library(name)
    if found is None:
        raise Error(
            f"lib{name} was not found; install ROCm 6 or 7, and set ROCM_PATH if it is not in /opt/rocm "
            "(TILEWRIGHT_EMULATE=rocm runs HIP kernels on the CPU)"
        )
    return found


class Hip:
    """Calling it calls a function by name, and gives its result."""

    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
            version = c_int()
            self._library.hipRuntimeGetVersion(ctypes.byref(version))
            if version.value // 10**7 not in MAJOR_VERSIONS:
                raise Error(f"{path} is HIP {version.value // 10**7}, and only HIP 6 and 7 are supported")
            self._library.hipGetErrorName.restype = c_char_p
            for name, (result, parameters) in FUNCTIONS.items():
                getattr(self._library, name).argtypes = (POINTER(result), *parameters) if result else parameters
        except (AttributeError, OSError) as error:
            raise Error(f"can't load HIP: {error}") from None

    def __call__(self, name: str, *arguments: Any) -> Any:
        kind = FUNCTIONS[name][0]
        results = [kind()] if kind else []
        status = getattr(self._library, name)(*results, *arguments)
        if status:
            self._library.hipGetLastError()  # or it would be blamed on another library's next call
            raise DriverError(f"{name} failed with {self._library.hipGetErrorName(status).decode()}", status)
        return getattr(results[0], "value", results[0]) if results else None
