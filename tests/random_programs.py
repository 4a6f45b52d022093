"""Random ONNX models of nested branches, loops, scans, sequences and sizes from data.

Their tensors hold small whole numbers, so every implementation must give the same bits.
"""

import random
from dataclasses import dataclass, field

import numpy as np
from onnx import parser

VECTOR, SEQUENCE = "float[?]", "seq(float[?])"
_DEEPEST = 3
_INPUTS = "float[n] x, float[m] y, float[p] s, int64 turns, int64 at, bool flag"
_CONSTANTS = """<int64[1] zero = {0}, int64[1] nine = {9}, int64[1] all = {-1}, float three = {3}, float seven = {7},
    float[2] pair = {5, 0}, int64 first = {0}, bool yes = {1}>"""


@dataclass
class _Scope:
    """The lines of one graph, and the names of each type that they may use. No sequence is empty."""

    names: dict[str, list[str]]
    depth: int = 0
    lines: list[str] = field(default_factory=list)

    def inner(self):
        return _Scope({kind: list(names) for kind, names in self.names.items()}, self.depth + 1)


class _Writer:
    def __init__(self, seed, sequences):
        self._random, self._count = random.Random(seed), 0
        self._kinds = [VECTOR, VECTOR, SEQUENCE] if sequences else [VECTOR]
        self._simple = [self._negation, self._shift, self._join, self._nonzero, self._cut, self._lookup]
        self._simple += [self._insertion, self._element, self._flattening] * sequences

    def model(self):
        scope = _Scope({VECTOR: ["x", "y", "s", "pair"], SEQUENCE: [], "bool": ["flag"], "int64": ["turns"]})
        self._random.choice([self._branch, self._loop])(scope)
        self._fill(scope, 3)
        outputs = self._results(scope, [VECTOR, *self._some_kinds()]) + self._results(scope, [VECTOR], anywhere=True)
        graph = f"net ({_INPUTS}) => ({', '.join(outputs)}) {_CONSTANTS} {_block(scope)}"
        return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')

    def _name(self):
        self._count += 1
        return f"v{self._count}"

    def _add(self, scope, expression, kind=None):
        scope.lines.append(f"{(name := self._name())} = {expression}")
        if kind:
            scope.names[kind].append(name)
        return name

    def _pick(self, scope, kind=VECTOR):
        """Mostly a recent one, so that little is dead."""
        if not scope.names[kind]:
            return self._add(scope, f"SequenceConstruct({self._pick(scope)})", SEQUENCE)
        return self._random.choice(scope.names[kind][-self._random.choice([1, 2, 3, 99]) :])

    def _some_kinds(self):
        return self._random.choices(self._kinds, k=self._random.randint(1, 3))

    def _fill(self, scope, most):
        for _ in range(self._random.randint(0, most)):
            nests = self._random.random() < 0.5 and scope.depth < _DEEPEST - self._random.randrange(2)
            self._random.choice([self._branch, self._loop, self._loop, self._scan] if nests else self._simple)(scope)

    def _results(self, scope, kinds, anywhere=False):
        picked = [self._random.choice(scope.names[kind][:3]) if anywhere else self._pick(scope, kind) for kind in kinds]
        return [f"{kind} {self._add(scope, f'Identity({name})')}" for kind, name in zip(kinds, picked, strict=True)]

    def _outputs(self, scope, kinds, expression, gathered=0):
        names = [self._name() for _ in range(len(kinds) + gathered)]
        scope.lines.append(f"{', '.join(names)} = {expression}")
        for kind, name in zip(kinds, names, strict=False):
            scope.names[kind].append(name)
        for name in names[len(kinds) :]:
            self._add(scope, f"Reshape({name}, all)", VECTOR)

    def _digest(self, scope):
        total = self._add(scope, f"ReduceSum <keepdims = 0> ({self._pick(scope)})")
        return self._add(scope, f"Mod <fmod = 1> ({total}, seven)")

    def _condition(self, scope):
        if self._random.random() < 0.4:
            return self._pick(scope, "bool")
        return self._add(scope, f"Less({self._digest(scope)}, three)", "bool")

    def _negation(self, scope):
        self._add(scope, f"Neg({self._pick(scope)})", VECTOR)

    def _shift(self, scope):
        total = self._add(scope, f"Add({self._pick(scope)}, {self._digest(scope)})")
        self._add(scope, f"Mod <fmod = 1> ({total}, seven)", VECTOR)

    def _join(self, scope):
        joined = self._add(scope, f"Concat <axis = 0> ({self._pick(scope)}, {self._pick(scope)})")
        self._add(scope, f"Slice({joined}, zero, nine)", VECTOR)

    def _nonzero(self, scope):
        x = self._pick(scope)
        found = self._add(scope, f"NonZero({x})")
        places = self._add(scope, f"Reshape({found}, all)")
        self._add(scope, f"Gather({x}, {places})", VECTOR)

    def _cut(self, scope):
        start = self._add(scope, f"Unsqueeze({self._pick(scope, 'int64')}, zero)")
        self._add(scope, f"Slice({self._pick(scope)}, {start}, nine)", VECTOR)

    def _lookup(self, scope):
        """It fails if `at` is out of range."""
        found = self._add(scope, "Gather(pair, at)")
        self._add(scope, f"Max({self._pick(scope)}, {found})", VECTOR)

    def _insertion(self, scope):
        position = self._random.choice(["", ", first"])
        longer = self._add(
            scope, f"SequenceInsert({self._pick(scope, SEQUENCE)}, {self._pick(scope)}{position})", SEQUENCE
        )
        if self._random.random() < 0.4:
            self._add(scope, f"SequenceErase({longer}{self._random.choice(['', ', first'])})", SEQUENCE)

    def _element(self, scope):
        self._add(scope, f"SequenceAt({self._pick(scope, SEQUENCE)}, first)", VECTOR)

    def _flattening(self, scope):
        joined = self._add(scope, f"ConcatFromSequence <axis = 0> ({self._pick(scope, SEQUENCE)})")
        self._add(scope, f"Slice({joined}, zero, nine)", VECTOR)

    def _branch(self, scope):
        condition, kinds, arms = self._condition(scope), self._some_kinds(), []
        for role in ("then_branch", "else_branch"):
            self._fill(inner := scope.inner(), 2)
            arms.append(f"{role} = {self._name()} () => ({', '.join(self._results(inner, kinds))}) {_block(inner)}")
        self._outputs(scope, kinds, f"If({condition}) <{', '.join(arms)}>")

    def _loop(self, scope):
        kinds, inner = self._some_kinds(), scope.inner()
        parameters = [(kind, self._name()) for kind in ("int64", "bool", *kinds)]
        for kind, name in parameters:
            inner.names[kind].append(name)
        self._fill(inner, 3)
        goes_on = self._condition(inner) if self._random.random() < 0.3 else "yes"
        results = [f"bool {self._add(inner, f'Identity({goes_on})')}", *self._results(inner, kinds)]
        rows = [
            self._add(inner, f"Add({self._random.choice('xy')}, {self._digest(inner)})")
            for _ in range(self._random.randrange(2))
        ]
        results += [f"{VECTOR} {row}" for row in rows]
        body = f"{self._name()} ({', '.join(map(' '.join, parameters))}) => ({', '.join(results)}) {_block(inner)}"
        starts = self._condition(scope) if self._random.random() < 0.2 else "yes"
        first = ", ".join([self._pick(scope, "int64"), starts, *(self._pick(scope, kind) for kind in kinds)])
        self._outputs(scope, kinds, f"Loop({first}) <body = {body}>", len(rows))

    def _scan(self, scope):
        """ONNX Runtime can't scan an empty tensor."""
        inner, held, element = scope.inner(), self._name(), self._name()
        self._add(inner, f"Add({self._pick(inner)}, {element})", VECTOR)
        self._fill(inner, 1)
        total = self._add(inner, f"Add({held}, {self._digest(inner)})")
        results = f"float {total}, float {self._add(inner, f'Neg({held})')}"
        body = f"{self._name()} (float {held}, float {element}) => ({results}) {_block(inner)}"
        short = self._add(scope, f"Slice({self._pick(scope)}, zero, nine)")
        scanned = self._add(scope, f"Concat <axis = 0> ({short}, pair)")
        self._outputs(scope, [], f"Scan(three, {scanned}) <num_scan_inputs = 1, body = {body}>", 2)


def _block(scope):
    return "{\n" + "\n".join(scope.lines) + "\n}"


def random_program(seed, sequences=True):
    """Its first output can replace its input `s`. Its last is one of its inputs."""
    return _Writer(seed, sequences).model()


def random_feeds(seed, count, longest=40):
    """In some, `at` is out of range."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        feed = {name: rng.integers(-2, 3, rng.choice([0, 1, 3, 6, longest])).astype("float32") for name in "xys"}
        numbers = {
            "turns": rng.choice([0, 1, 2, 3, 4]),
            "at": rng.choice([0, 0, 0, -2, 1, 2]),
            "flag": rng.random() < 0.5,
        }
        yield feed | {name: np.array(value) for name, value in numbers.items()}
