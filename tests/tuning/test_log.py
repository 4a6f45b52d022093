import codecs
import dataclasses
import json
import pickle

import pytest

from tilewright.errors import Error
from tilewright.tuning import log
from tilewright.tuning.history import History, hardware
from tilewright.tuning.space import Setting


def record(seconds=1.0, target="llvm -keys=cpu", size=8, status=0):
    settings = (Setting("tile", "sp", [-1, 4]), Setting("mode", "ot", "é"))
    return log.Record(target, ("mm", (size, 2), None), 3, settings, log.Outcome((seconds,), status, 0.5, 1.7e9))


LINE = log.encode(record()).encode()


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        codecs.BOM_UTF8 + LINE + b"\r\n",
        b"\n  \r\n# caf\xe9\n" + LINE + b"\n\n",
        LINE + b"\n" + LINE[:57],
        LINE + b"\n{",
        b"// old Mac\r" + LINE + b"\r" + LINE[:57],
    ],
)
def test_untidy_logs_load_and_can_be_added_to(tmp_path, content):
    path = tmp_path / "log"
    path.write_bytes(content)
    assert log.read(path) == [record()]
    log.append(path, [record(2.0)])
    assert log.read(path) == [record(), record(2.0)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINE[:57], "not JSON"),
        (b"[1]", "expected an object"),
        (b'{"version": 0.2}', "no member 'input'"),
        (LINE.replace(b"0.2", b"0.3"), "format is 0.3"),
        (LINE.replace(b"[1.0]", b"[NaN]"), "not times"),
        (LINE.replace(b"[1.0]", b"[]"), "not times"),
        (LINE.replace(b"[-1, 4]", b"[-1, 0]"), "can't have the value"),
        (LINE.replace(b'"sp"', b'"xx"'), "unknown kind"),
        (b"llvm\tgASVAA==\tgASVAA==\tgASVAA==\t0.2", "pickled logs are refused"),
        (pickle.dumps([1]), "pickled logs are refused"),
    ],
)
def test_a_bad_line_is_reported_by_number(tmp_path, line, reason):
    (tmp_path / "log").write_bytes(b"# first\n" + LINE + b"\n" + line + b"\n" + LINE)
    with pytest.raises(Error, match=f"line 3 .*{reason}"):
        log.read(tmp_path / "log")


def test_the_first_format_is_read():
    config = {"i": 3, "t": "", "c": None, "e": [["tile", "sp", [-1, 4]], ["mode", "ot", "é"]]}
    given = ["llvm -target=arm", "mm", [[8, 2], None], {}, ["mm", [8, 2], 0], config]
    line = json.dumps({"i": given, "r": [[1.0], 0, 0.5, 1.7e9], "v": 0.1})
    assert log.decode(line) == dataclasses.replace(record(), target="llvm -target=arm")


def test_the_model_goes_before_the_keys_and_failures_never_count():
    board, other = record(3.0, "cuda -model=t4"), record(2.0, "cuda -keys=cuda,gpu -unheard-of=1")
    history = History([record(0.1, "cuda", status=4), board, other, record(0.1, "cuda", size=9), record(9, "abacus")])
    found = [history.find(target, board.workload) for target in ("cuda -model=t4", "cuda", "opencl", "llvm")]
    assert found == [board, other, other, None]
    alike = [hardware("cuda -model=t4").is_like(hardware(text)) for text in ("cuda", "opencl", "cuda -model=a10")]
    assert alike == [True, False, False]
