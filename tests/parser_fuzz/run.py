"""Runs a parser on one input after another, and tells which did anything but succeed or raise `tw.Error`."""

import contextlib
import random
import signal
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import tilewright as tw
from parser_fuzz import packets, parsers
from tilewright.runtime import device

PARSERS = {parser.__name__: parser for parser in (*parsers.PARSERS, *packets.PARSERS)}


class TooSlow(BaseException):
    pass


@dataclass
class Tally:
    accepted: int = 0
    refused: int = 0
    faults: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By the kind of exception and its place: the first case that raised it, and the traceback."""


def case(make, seed, number):
    return make(random.Random(f"{seed}/{number}"))


@contextlib.contextmanager
def _only_the_cpu():
    """An input may name any device, and drivers are not what is being tried."""
    with (
        mock.patch.dict(device.BACK_ENDS, {"cpu": device.BACK_ENDS["cpu"]}, clear=True),
        mock.patch.dict(device._devices, {("cpu", 0, False): device.get_device("cpu")}, clear=True),
        mock.patch.dict("os.environ", TILEWRIGHT_EMULATE=""),
    ):
        yield


@contextlib.contextmanager
def _within(cpu_seconds):
    def expire(*_):
        raise TooSlow(f"more than {cpu_seconds} s")

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def fuzz(make, parse, seed, numbers, seconds_each=None):
    tally = Tally()
    with _only_the_cpu(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number in numbers:
            content = case(make, seed, number)
            try:
                with _within(seconds_each) if seconds_each else contextlib.nullcontext():
                    parse(content)
                tally.accepted += 1
            except tw.Error:
                tally.refused += 1
            except (Exception, TooSlow) as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = next((x for x in reversed(frames) if "src" in Path(x.filename).parts), frames[-1])
                place = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
                tally.faults.setdefault(place, (number, traceback.format_exc(-6)))
    return tally
