"""The emulator finds what would be silent on a GPU."""

import numpy as np
import pytest

import tilewright as tw
from gpu_kernels import interpreted, launch, run
from tilewright.ir import Buffer, Scope, Var, intrinsics


@pytest.fixture
def emulated(monkeypatch, require_gpu):
    monkeypatch.setenv("TILEWRIGHT_EMULATE", "cuda")
    return require_gpu("cuda")


def fragile():
    """Reverses 64 values. Its arguments move the global and shared accesses, and say who reaches the barrier."""
    x, far, near, waiting = Buffer("x", "float32", [64]), Var("far"), Var("near"), Var("waiting")
    with launch(1, 64) as (b, _, i):
        tile = b.allocate("tile", "float32", [64], Scope.SHARED)
        b.store(tile[i + near], x[i + far])
        with b.if_(i < waiting):
            b.evaluate(intrinsics.barrier())
        b.store(x[i], tile[63 - i])
    return b.function("fragile", [x, far, near, waiting])


X = np.arange(1, 65, dtype="float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0, 64), r"index 64 is out of bounds: argument 1 has 64 elements, in thread \(63, 0, 0\)"),
        ((0, -1, 64), "index -1 is out of bounds: a shared or local array"),
        ((0, 0, 32), "only some threads of a block reach a barrier"),
        ((0, 0, 5), "only some threads of a warp"),
    ],
)
def test_faults_are_reported_and_the_next_launch_works(emulated, arguments, message):
    with pytest.raises(tw.Error, match=message):
        run(fragile(), emulated, X, *arguments)
    with pytest.raises(tw.Error, match=r"outside|only some"):
        interpreted(fragile(), X, *arguments)
    assert (run(fragile(), emulated, X, 0, 0, 64)[0] == X[::-1]).all()


def test_a_missing_barrier_gives_a_wrong_result(emulated):
    assert not (run(fragile(), emulated, X + 100, 0, 0, 0)[0] == X[::-1] + 100).all()
