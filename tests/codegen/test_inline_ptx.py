"""An instruction that carries PTX, and what only NVRTC can check."""

import numpy as np
import pytest

import tilewright as tw
from gpu_kernels import interpreted, launch, run
from tilewright.codegen import compile_kernel
from tilewright.dtype import VOID
from tilewright.ir import Buffer, Scope, cast, maximum
from tilewright.ir.expr import call
from tilewright.ir.gpu import Instruction
from tilewright.runtime.device import get_device
from tilewright.target import parse_target


def _put(place, value):
    place[0] = value


FMA2 = Instruction("fma2", lambda a, b, c: a * b + c, has_effects=False, ptx="fma.rn.f16x2 $r, $0, $1, $2;", updates=2)
PUT = Instruction("put", _put, ptx="st.shared.u32 [$0], $1;")
SHIFT = Instruction("shift", lambda x, n: x << n, ptx="shl.b32 $r, $0, $1;")
X = np.arange(16, dtype="float16").reshape(8, 2)


def with_ptx():
    x, y = Buffer("x", "float16x2", [8]), Buffer("y", "int32", [8])
    with launch(1, 8) as (b, _, i):
        tile = b.allocate("tile", "int32", [8], Scope.SHARED)
        b.store(x[i], call(FMA2, "float16x2", x[i], x[i], maximum(x[i], 3)))
        b.evaluate(call(PUT, VOID, tile.address(i), call(SHIFT, "int32", cast(cast(i, "bfloat16"), "int32"), 2)))
        b.store(y[i], tile[i])
    return b.function("f", [x, y])


def assert_right(x, y):
    assert (x == X * X + np.maximum(X, 3)).all() and (y == np.arange(8) * 4).all()


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
def test_it_compiles_with_no_device(require_compiler, arch):
    require_compiler("cuda")
    assert compile_kernel(with_ptx(), parse_target(f"cuda -arch={arch}")).code.startswith(b"\x7fELF")


def test_the_interpreter_knows_its_meaning():
    assert_right(*interpreted(with_ptx(), X, np.zeros(8, "int32")))


def test_only_real_nvidia_hardware_runs_it(gpu):
    if gpu == "cuda" and not get_device(gpu).emulated:
        assert_right(*run(with_ptx(), gpu, X, np.zeros(8, "int32")))
    else:
        with pytest.raises(tw.Error, match=f"inline PTX|'fma2'.* not supported on {gpu}"):
            run(with_ptx(), gpu, X, np.zeros(8, "int32"))


def test_an_architecture_that_nvrtc_lacks(require_compiler):
    require_compiler("cuda")
    with pytest.raises(tw.Error, match="NVRTC can't compile for sm_20"):
        compile_kernel(with_ptx(), parse_target("cuda -arch=sm_20"))
