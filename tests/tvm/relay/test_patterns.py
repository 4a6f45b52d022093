"""What can't be compared with TVM: depth, time and errors. tests/tvm/programs/patterns_*.py have the rest."""

import pytest

import tvm
from tvm import relay
from tvm.relay.dataflow_pattern import (
    DFPatternCallback,
    dominates,
    is_constant,
    is_op,
    is_var,
    rewrite,
    wildcard,
)
from tvm.relay.testing import count_ops

X, Y = relay.var("x"), relay.var("y")


def repeated(step, start, times):
    for _ in range(times):
        start = step(start)
    return start


class Replace(DFPatternCallback):
    def __init__(self, pattern, make, **options):
        super().__init__(**options)
        self.pattern, self.make = pattern, make

    def callback(self, pre, post, node_map):
        return self.make(post)


def test_depth_is_no_limit():
    chain = repeated(lambda e: -e, relay.exp(X), 1500)
    negation = is_op("negative")(wildcard())
    assert repeated(is_op("negative"), is_op("exp")(is_var()), 1500).match(chain)
    assert len(dominates(is_op("exp")(wildcard()), negation, negation).partition(chain).args) == 1
    pairs = Replace(is_op("negative")(negation), lambda post: post.args[0].args[0])
    assert count_ops(pairs.rewrite(chain)) == {"exp": 1}
    rest = wildcard()
    rest.redirect_to(is_op("negative")(rest) | is_op("exp")(is_var()))
    assert rest.match(chain)


def test_diamonds_take_no_exponential_time():
    diamonds = repeated(lambda e: relay.exp(e) + relay.exp(e), relay.log(X), 60)
    for bottom, matches in [(is_op("log")(is_var()), True), (is_constant(), False)]:
        assert repeated(lambda p: is_op("exp")(p) + is_op("exp")(p), bottom, 60).match(diamonds) == matches
        assert dominates(bottom, wildcard(), wildcard() + wildcard()).match(diamonds) == matches


def test_a_value_that_is_used_elsewhere_stays_outside():
    inner = X * Y / X
    pattern = (wildcard() / wildcard()) * wildcard()
    assert isinstance(pattern.partition(inner).op, relay.Function)
    shared = inner + inner.args[0]
    assert pattern.partition(shared) is shared


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: is_op("add")(X, wildcard()), r"is_expr\(\) makes one"),
        (lambda: is_op("nn.nothing"), "no operator"),
        (lambda: wildcard().match(tvm.IRModule()), "expected a Relay expression"),
        (lambda: rewrite(DFPatternCallback(), X), "that have a pattern"),
        (lambda: Replace(wildcard() + wildcard(), lambda post: None).rewrite(X + Y), "must return an expression"),
        (lambda: Replace(is_op("exp")(is_var()), lambda post: -post).rewrite(relay.exp(X)), "rewrite_once"),
        (lambda: relay.transform.MergeComposite([("name",)]), "pattern table"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tvm.TVMError, match=message):
        mistake()
