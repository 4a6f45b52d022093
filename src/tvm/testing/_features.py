"""What a test may require, as pytest's marks."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from tilewright.runtime.cpu import host
from tvm import support
from tvm.error import InvalidValue, TVMError
from tvm.runtime.devices import device, enabled
from tvm.testing._targets import GPUS, listed_targets, target_kind

_Check: TypeAlias = Callable[[], bool | str]
"""True, or else False or the reason."""
_LEVELS = ("optional", "compile-only", "compile-and-run")

IS_IN_CI = os.environ.get("CI") == "true"
SKIP_SLOW_TESTS = os.environ.get("SKIP_SLOW_TESTS", "").lower() in ("true", "1", "yes")


def _mark() -> Any:
    return importlib.import_module("pytest").mark


class _Marks(list[Any]):
    """What calling a feature with no test gives: a list of marks in some releases, and a decorator in others."""

    def __call__(self, func: Any) -> Any:
        return functools.reduce(lambda marked, mark: mark(marked), self, func)


class Feature:
    """A decorator that marks a test, and skips it where the feature or one of its parents is absent."""

    _all_features: ClassVar[dict[str, Feature]] = {}

    def __init__(
        self,
        name: str,
        long_name: str | None = None,
        cmake_flag: str | None = None,
        target_kind_enabled: str | None = None,
        compile_time_check: _Check | None = None,
        target_kind_hardware: str | None = None,
        run_time_check: _Check | None = None,
        parent_features: str | Sequence[str] | None = None,
    ) -> None:
        self.name, self.long_name = name, long_name or name
        self.parent_features = [parent_features] if isinstance(parent_features, str) else list(parent_features or ())
        self._to_compile: list[_Check] = [compile_time_check] if compile_time_check else []
        self._to_run: list[_Check] = [run_time_check] if run_time_check else []
        if cmake_flag:
            self._to_compile.append(lambda: support.libinfo().get(cmake_flag) == "ON")
        if target_kind_enabled:
            self._to_compile.append(lambda: target_kind_enabled in map(target_kind, listed_targets()))
        if target_kind_hardware:
            self._to_run.append(lambda: device(target_kind_hardware).exist)
        self._all_features[name] = self

    def _lineage(self) -> list[Feature]:
        return [self, *(each for name in self.parent_features for each in self._all_features[name]._lineage())]

    def _obstacle(self, support_required: str) -> str | None:
        if support_required not in _LEVELS:
            raise InvalidValue(f"support_required must be one of {_LEVELS}, not {support_required!r}")
        for feature in reversed(self._lineage()):
            for checks in (feature._to_compile, feature._to_run)[: _LEVELS.index(support_required)]:
                for verdict in (check() for check in checks):
                    if isinstance(verdict, str) or not verdict:
                        return verdict or f"no {feature.long_name} here"
        return None

    def marks(self, support_required: str = "compile-and-run") -> list[Any]:
        obstacle = self._obstacle(support_required)
        names = dict.fromkeys(feature.name for feature in self._lineage())
        return [*(getattr(_mark(), name) for name in names), _mark().skipif(bool(obstacle), reason=obstacle or "")]

    def __call__(self, func: Any = None, *, support_required: str = "compile-and-run") -> Any:
        marks = _Marks(self.marks(support_required))
        return marks if func is None else marks(func)

    @classmethod
    def require(cls, name: str, support_required: str = "compile-and-run") -> Any:
        return cls._all_features[name](support_required=support_required)


def _on(kind: str, parent: str | None = "gpu") -> Feature:
    return Feature(kind, target_kind_enabled=kind, target_kind_hardware=kind, parent_features=parent)


def _cpu(name: str, architecture: str, *features: str) -> Feature:
    def is_here() -> bool:
        return host.architecture(host.triple()) == architecture and host.features().issuperset(features)

    return Feature(name, run_time_check=is_here)


def _never(name: str) -> Feature:
    return Feature(name, compile_time_check=lambda: f"Tilewright's classic TVM API has no {name}")


requires_gpu = Feature("gpu", run_time_check=lambda: any(device(kind).exist for kind in GPUS))
requires_multi_gpu = Feature("multi_gpu", run_time_check=lambda: any(device(kind, 1).exist for kind in GPUS))
requires_llvm = _on("llvm", None)
requires_cuda, requires_opencl, requires_vulkan, requires_metal, requires_rocm = map(_on, GPUS)
requires_cudnn, requires_cublas, requires_cudagraph, requires_nvptx = (
    Feature(name, parent_features="cuda") for name in ("cudnn", "cublas", "cudagraph", "nvptx")
)
requires_hipblas = Feature("hipblas", parent_features="rocm")
requires_rpc = Feature("rpc", compile_time_check=lambda: enabled("rpc"))

requires_x86 = _cpu("x86", "x86_64")
requires_x86_vnni = _cpu("x86_vnni", "x86_64", "avx512vnni")
requires_x86_avx512 = _cpu("x86_avx512", "x86_64", "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
requires_x86_amx = _cpu("x86_amx", "x86_64", "amx-int8")
requires_aarch64 = _cpu("aarch64", "aarch64")
requires_aarch64_sve = _cpu("aarch64_sve", "aarch64", "sve")
requires_aarch64_sme = _cpu("aarch64_sme", "aarch64", "sme")
requires_arm_dot = _cpu("arm_dot", "aarch64", "dotprod")
requires_arm_fp16 = _cpu("arm_fp16", "aarch64", "fullfp16")

requires_tensorcore = Feature("tensorcore", parent_features="cuda")
requires_matrixcore, requires_cutlass = map(_never, ("matrixcore", "cutlass"))
requires_hexagon, requires_libtorch, requires_micro = map(_never, ("hexagon", "libtorch", "micro"))
requires_mrvl, requires_nccl, requires_nnapi = map(_never, ("mrvl", "nccl", "nnapi"))
requires_openclml, requires_vitis_ai = map(_never, ("openclml", "vitis_ai"))
requires_aprofile_aem_fvp = _never("aprofile_aem_fvp")


def uses_gpu(func: Any = None) -> Any:
    return requires_gpu(func, support_required="optional")


vars(uses_gpu)["marks"] = lambda: requires_gpu.marks("optional")


def uses_multi_gpu(func: Any) -> Any:
    return requires_multi_gpu(func, support_required="optional")


def skip_if_no_reference_system(func: Any) -> Any:
    """That is microTVM's simulator."""
    return requires_micro(func)


def slow(fn: Any) -> Any:
    return _mark().skipif(SKIP_SLOW_TESTS, reason="SKIP_SLOW_TESTS is set")(fn)


def skip_if_32bit(reason: str) -> Any:
    return _mark().skipif(sys.maxsize < 2**32, reason=reason)


def _cuda_of_at_least(what: str, wanted: tuple[int, ...], find: Callable[[], tuple[int, ...]]) -> _Marks:
    try:
        is_older = find() < wanted
    except TVMError:
        is_older = True
    reason = f"needs {what} {'.'.join(map(str, wanted))}"
    return _Marks([*requires_cuda.marks(), _mark().skipif(is_older, reason=reason)])


def _compute_version() -> tuple[int, int]:
    from tvm.contrib import nvcc

    return nvcc.parse_compute_version(nvcc.get_target_compute_version())


def requires_cuda_compute_version(major_version: int, minor_version: int = 0) -> Any:
    return _cuda_of_at_least("compute capability", (major_version, minor_version), _compute_version)


def requires_nvcc_version(major_version: int, minor_version: int = 0, release_version: int = 0) -> Any:
    from tvm.contrib import nvcc

    return _cuda_of_at_least("CUDA", (major_version, minor_version, release_version), nvcc.get_cuda_version)


def is_ampere_or_newer() -> bool:
    return _compute_version() >= (8, 0)


def _marking_cases(mark: Callable[[str], object], cases: Sequence[Any], reason: str) -> Callable[[Any], Any]:
    def decorator(test: Any) -> Any:
        @functools.wraps(test)
        def checked(*args: Any, **kwargs: Any) -> Any:
            running = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
            if any(running.endswith(f"[{case}]") for case in cases):
                mark(reason)
            return test(*args, **kwargs)

        return checked

    return decorator


def skip_parameterizations(*skip_params: str, reason: str) -> Callable[[Any], Any]:
    """By their ids, as pytest shows them in brackets."""
    return _marking_cases(importlib.import_module("pytest").skip, skip_params, reason)


def xfail_parameterizations(*xfail_params: str, reason: str) -> Callable[[Any], Any]:
    return _marking_cases(importlib.import_module("pytest").xfail, xfail_params, reason)
