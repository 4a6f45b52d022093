"""Short classic programs print what they printed under TVM 0.19. `tools/record-classic-programs` records that."""

import pytest

from classic_programs import PROGRAMS, difference, printed


@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("*.py")), ids=lambda path: path.stem)
def test_a_program_prints_what_it_did_under_tvm(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = program.with_suffix(".txt").read_text()
    assert expected.strip()
    assert difference(printed(program), expected) is None


def test_only_rounding_is_forgiven():
    assert not difference("[ 1.00001 -0.   0.123]", "[1. 0.\n 0.124]")
    for ours, theirs in [
        ("1.001", "1.003"),
        ("100001", "100002"),
        ("1", "1."),
        ("1 2", "1"),
        ("0.1", "0.2"),
        ("a", "b"),
    ]:
        assert difference(ours, theirs)
