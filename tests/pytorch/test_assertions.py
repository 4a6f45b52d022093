"""A check in a PyTorch program is a check in the result.

PYTEST_DONT_REWRITE, since Dynamo must see a plain `assert`.
"""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from pytorch.test_programs import Call

GOOD = torch.tensor([1.0, 2.0, 0.0, 3.0])


def python_assert(x):
    assert (x >= 0).all(), "negative input"
    return x.sqrt()


def nothing_but_a_check(x):
    torch._assert_async((x >= 0).all(), "negative input")
    return x


def no_message(x):
    torch._assert_async(x[0])
    return x + 1


def whole_tensor(x):
    torch._check_tensor_all(x >= 0)
    return x + 1


def equal_number(x):
    count = (x > 0).sum().item()
    torch._check(count == 3)  # after which PyTorch takes it for the constant 3
    return x * count


def float_number(x):
    torch._check(x.sum().item() > 5.5)
    return x + 1


def bounded_number(x):
    count = (x > 0).sum().item()
    torch.sym_constrain_range(count, min=3, max=4)
    return x[:count]


def size_from_data(x):
    kept = x[x > 0]
    torch._check(kept.shape[0] == 3)
    return x * 2


def only_a_shape_is_used(x):
    return torch.ones_like(F.one_hot(x.long(), 4))


def doubled_if_positive(x):
    return nothing_but_a_check(x) * 2


def unused_branch(x):
    torch.cond(x[0] > 0, doubled_if_positive, torch.neg, (x,))
    return x


def branch_without_results(x):
    def only_check(x):
        nothing_but_a_check(x)
        return ()

    torch.cond(x[0] > 0, only_check, lambda x: (), (x,))
    return x + 1


def only_a_loops_shape_is_used(x):
    def turn(n, x):
        return n + 1, unused_branch(x) * 2

    return x + torch.while_loop(lambda n, x: n < 2, turn, (torch.tensor(0), x))[1].shape[0]


CASES = [
    (python_assert, [1.0, -2, 0, 3], "negative input"),
    (nothing_but_a_check, [1.0, 2, 0, torch.nan], "negative input"),
    (no_message, [0.0, 2, 0, 3], "assertion"),
    (whole_tensor, [1.0, 2, -1, 3], "assertion"),
    (equal_number, [1.0, 2, 1, 3], "assertion"),
    (float_number, [1.0, 1, 0, 3], "5.5"),
    (bounded_number, [1.0, 0, 0, 3], ">= 3|at least 3"),
    (size_from_data, [1.0, 0, 0, 3], "assertion"),
    (only_a_shape_is_used, [1.0, 7, 0, 3], "out of range|Class values"),
    (unused_branch, [1.0, -2, 0, 3], "negative input"),
    (branch_without_results, [1.0, -2, 0, 3], "negative input"),
    (only_a_loops_shape_is_used, [1.0, -2, 0, 3], "negative input"),
]
each_case = pytest.mark.parametrize(("function", "bad", "message"), CASES, ids=[case[0].__name__ for case in CASES])


def check(model, function, bad, message):
    with pytest.raises((AssertionError, RuntimeError)):
        function(torch.tensor(bad))
    for _ in range(2):
        torch.testing.assert_close(torch.as_tensor(model(GOOD)), function(GOOD))
        with pytest.raises(tw.Error, match=message):
            model(torch.tensor(bad))


@each_case
def test_a_module_keeps_its_checks(function, bad, message):
    check(tw.compile(Call(function), example_inputs=GOOD, threads=1), function, bad, message)


@pytest.mark.slow
@each_case
def test_torch_compile_keeps_the_checks(function, bad, message):
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        check(torch.compile(function, backend="tilewright"), function, bad, message)


@pytest.mark.parametrize("case", [CASES[0], CASES[6]], ids=lambda case: case[0].__name__)
def test_checks_survive_both_kinds_of_file(case, tmp_path):
    program = torch.export.export(Call(case[0]), (GOOD,), strict=case[0] is python_assert)
    torch.export.save(program, tmp_path / "checked.pt2")
    tw.compile(tmp_path / "checked.pt2", threads=1).save(tmp_path / "checked.tw")
    check(tw.load(tmp_path / "checked.tw"), *case)


@pytest.mark.parametrize("kind", ["cuda", "opencl"])
def test_checks_hold_on_a_gpu(kind, require_gpu):
    check(tw.compile(Call(nothing_but_a_check), require_gpu(kind), example_inputs=GOOD), *CASES[1])


def test_a_check_in_a_branch_counts_only_when_that_is_taken():
    def function(x):
        return torch.cond(x[0] > 0, lambda x: nothing_but_a_check(x).clone(), torch.neg, (x,))

    model = tw.compile(Call(function), example_inputs=GOOD, threads=1)
    assert model(-GOOD).tolist() == GOOD.tolist()
    with pytest.raises(tw.Error, match="negative input"):
        model(torch.tensor([1.0, -1, 0, 0]))


def test_the_first_check_to_fail_speaks_before_what_relies_on_it():
    def function(x):
        torch._assert_async((x < 4).all(), "too large")
        torch._assert_async((x < 5).all(), "far too large")
        return torch.arange(4.0)[x.long()]

    with pytest.raises(tw.Error, match=r"^too large \(at '.*assert"):
        tw.compile(Call(function), example_inputs=GOOD, threads=1)(GOOD + 9)
