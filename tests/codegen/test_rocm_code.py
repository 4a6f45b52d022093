"""Real code objects, with no AMD GPU."""

import pytest

import tilewright as tw
from code_objects import ARCHITECTURES, metadata
from gpu_kernels import launch
from tilewright.codegen import compile_kernel
from tilewright.ir import Buffer, Scope, intrinsics
from tilewright.target import parse_target


def reversal():
    x = Buffer("x", "float32", [512])
    with launch(1, 512) as (b, _, i):
        tile = b.allocate("tile", "float32", [512], Scope.SHARED)
        b.store(tile[i], x[i])
        b.evaluate(intrinsics.barrier())
        b.store(x[i], tile[511 - i])
    return b.function("reverse", [x])


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_code_object_declares_its_work_group(require_compiler, arch):
    require_compiler("rocm")
    target = parse_target(f"rocm -mcpu={arch}")
    code = compile_kernel(reversal(), target).code
    assert code.startswith(b"\x7fELF") and arch.encode() in code
    assert metadata(code, ".max_flat_workgroup_size") == [512]
    assert metadata(code, ".wavefront_size") == [target.warp_size]
    assert metadata(code, ".group_segment_fixed_size") == [2048]
    assert metadata(code, ".vgpr_spill_count") == [0]


def test_an_unknown_architecture_is_an_error_and_no_crash(require_compiler):
    require_compiler("rocm")
    with pytest.raises(tw.Error, match="hiprtc can't compile for gfx9ff"):
        compile_kernel(reversal(), parse_target("rocm -mcpu=gfx9ff"))
