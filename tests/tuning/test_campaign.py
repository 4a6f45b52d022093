"""What the tuner decides, on a machine whose times are scripted."""

import dataclasses
import functools
import json
import pickle

import numpy as np
import pytest

import tilewright as tw
from nets import Net
from tilewright.api import read_model
from tilewright.compiler.choices import Choices
from tilewright.compiler.model import compile_graph
from tilewright.options import Options
from tilewright.runtime.module import Module
from tilewright.target import host_cpu
from tilewright.target.placement import Placement
from tilewright.tuner import parse_budget
from tilewright.tuning import log
from tilewright.tuning.campaign import Campaign
from tilewright.tuning.ledger import Ledger, LoggedChoices
from tilewright.tuning.log import Status
from tilewright.tuning.measure import Failure
from tilewright.tuning.race import ratios, wins
from tilewright.tuning.stations import StationLost, Stations


def two_pools(width=6):
    net = Net()
    y = net.MaxPool(net.input(1, 2, 2, width), kernel_shape=[1, 2], pads=[0, 0, 0, 1])
    return net.model(net.AveragePool(y, kernel_shape=[2, 1]))


@functools.cache
def compiled():
    plan = compile_graph(read_model(two_pools()), Options(Placement.on(host_cpu()), 1), choices=(choices := Choices()))
    return plan, choices.sites


def labelled(*names):
    """Stands for a plan with these candidates."""
    return dataclasses.replace(compiled()[0], target=json.dumps([int(name.split()[0][-1]) for name in names]))


class Machine:
    """Builds and runs. Candidates go by their widths. The default's is 6, and each takes 1 unless told otherwise."""

    count = 1

    def __init__(self, alone=(), in_model=(), whole=sum, noise=0.002, patience=None):
        self.alone, self.in_model, self.whole, self.noise = dict(alone), dict(in_model), whole, noise
        self.random, self.tried, self.patience = np.random.default_rng(0), [], patience

    def compile(self, choices):
        choices.sites.update(sites := compiled()[1])
        return labelled(*(choices.wanted(key) or site.candidates[0] for key, site in sites.items()))

    def build(self, packed):
        return [(Module("", labelled(*pickle.loads(each).args), "cpu", ()).to_bytes(), 0.1) for each in packed]

    def run(self, race):
        widths = [json.loads(plan.target) for plan in race.plans]
        if len(widths[0]) == 1:
            if len(self.tried) == self.patience:
                raise KeyboardInterrupt
            self.tried.append(widths[1][0])
        script = self.alone if len(widths[0]) == 1 else self.in_model
        steps = [[script.get(width, 1) for width in plan] for plan in widths]
        if failures := [x for plan in steps for x in plan if isinstance(x, Status)]:
            return Failure(failures[0], failures[0].name)
        times = np.array(steps if race.by_step else [[self.whole(plan)] for plan in steps])[:, None] * 1e-3
        return times * self.random.lognormal(0, self.noise, (len(times), 15, times.shape[2]))

    def close(self):
        pass

    def tune(self, path, **options):
        stations = Stations([self], host_cpu(), 1)
        return Campaign(self.compile, stations, self, Ledger(str(path)), lambda *_: None, 1e6, **options).run({}, {})


def widths(path):
    """What `compile` would take from the log."""
    return json.loads(Machine().compile(LoggedChoices(log.read(path))).target)


@pytest.mark.parametrize(
    ("machine", "chosen", "speedup"),
    [
        pytest.param(Machine({3: 0.8, 2: 0.9}, {3: 0.8, 2: 0.9}), 3, 1.25, id="the fastest"),
        pytest.param(Machine({3: 0.5, 2: 0.9}, {3: 1.2, 2: 0.9}), 2, 1.11, id="not one that is fast only alone"),
        pytest.param(Machine({3: 1.03}, {3: 0.8}), 3, 1.25, id="one that is fast only in the model"),
        pytest.param(Machine({3: Status.WRONG_ANSWER}, {3: 0.1}), 6, 1, id="not a wrong one"),
        pytest.param(Machine({3: 0.5, 2: 0.8}, {3: Status.RUN_FAILED, 2: 0.8}), 2, 1.25, id="not one that crashes"),
        pytest.param(Machine({3: 0.8}, {3: 0.8}, lambda steps: 1 / sum(steps)), 6, 1, id="not if the model is slower"),
        pytest.param(Machine({3: 0.995}, {3: 0.995}), 6, 1, id="not for a trifle"),
        pytest.param(Machine(noise=0.2), 6, 1, id="not by luck"),
    ],
)
def test_which_candidate_replaces_the_default(machine, chosen, speedup, tmp_path):
    result = machine.tune(tmp_path / "log")
    assert widths(tmp_path / "log") == [chosen, chosen]
    assert result.speedup == pytest.approx(speedup, abs=0.02) and len(result.changes) == 2 * (chosen != 6)
    assert all(f"width 6 -> {chosen}" in str(change) for change in result.changes)


def test_from_the_worst_start_the_default_is_found_again(tmp_path):
    times = {1: 3, 2: 2, 3: 1.5}
    assert Machine(times, times).tune(tmp_path / "log", start=-1).speedup == pytest.approx(3, abs=0.05)
    assert widths(tmp_path / "log") == [6, 6]


def test_a_stopped_run_resumes_and_a_win_that_no_longer_holds_is_dropped(tmp_path):
    path, first, second = tmp_path / "log", Machine({3: 0.8}, {3: 0.8}, patience=3), Machine({3: 0.8}, {3: 0.8})
    with pytest.raises(KeyboardInterrupt):
        first.tune(path)
    with pytest.warns(UserWarning, match="none that was confirmed"):
        tw.compile(two_pools(), threads=1, log=path)
    second.tune(path)
    assert sorted(first.tried + second.tried) == [1, 1, 2, 2, 3, 3] and widths(path) == [3, 3]
    assert Machine({}, {3: 1.3}).tune(path).trials == 0 and widths(path) == [6, 6]


def test_compile_takes_a_log_only_for_what_it_was_made_for(tmp_path):
    Machine({3: 0.8}, {3: 0.8}).tune(path := tmp_path / "log")

    def kernels(model, **options):
        return [kernel.code for kernel in tw.compile(model, **{"threads": 1, **options})._plan.kernels]

    assert kernels(two_pools(), log=path) != kernels(two_pools())
    for model, options, reason in [
        (two_pools(), {"threads": 2}, "1 thread', not for .*2 threads"),
        (two_pools(), {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53"}, "not for .*cortex-a53"),
        (two_pools(9), {}, "other shapes"),
    ]:
        with pytest.warns(UserWarning, match=reason):
            assert kernels(model, log=path, **options) == kernels(model, **options)
    path.write_text(path.read_text().replace("width=3", "width=300"))
    with pytest.warns(UserWarning, match="no longer exist for 2"):
        assert kernels(two_pools(), log=path) == kernels(two_pools())
    assert Machine().tune(path).trials == 2


def test_a_lost_device_costs_no_trial_until_none_is_left():
    class Device(Machine):
        def run(self, race):
            if self.patience == 0:
                raise StationLost("it is gone")
            self.patience -= 1
            return race

    stations = Stations([Device(patience=0), Device(patience=5)], host_cpu(), 1)
    with pytest.warns(UserWarning, match="it is gone"):
        assert sorted(result for _, result, _ in stations.run(range(5))) == list(range(5))
        with pytest.raises(tw.Error, match="no device is left"):
            list(stations.run(range(3)))


def test_a_win_must_be_too_regular_for_chance():
    assert wins([0.9] * 8 + [1.5], 0.01)
    assert not any(wins(each, 0.01) for each in ([0.5] * 6 + [1.01] * 3, [0.5] * 3, [0.995] * 20, []))


def test_interruptions_do_not_hide_a_gain():
    seconds, reference = np.full(14, 0.9), np.ones(14)
    seconds[::3], reference[1::5] = 20, 20
    assert ratios(seconds, reference) == [0.9] * 7


def test_budgets():
    assert list(map(parse_budget, ["90", 1.5, "30s", "5m", "1h 30min", ".5M"])) == [90, 1.5, 30, 300, 5400, 30]
    for bad in ("", "soon", "0s", -1, "5ms", "nan", "inf", None, True):
        with pytest.raises(tw.Error, match="such as 90s"):
            parse_budget(bad)
