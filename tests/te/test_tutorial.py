import re
from pathlib import Path

TUTORIAL = Path(__file__).parents[2] / "docs" / "kernels.md"


def test_the_tutorial_runs_and_prints_what_it_shows(gpu, capsys):
    code, shown = (
        "".join(re.findall(rf"```{kind}\n(.*?)```", TUTORIAL.read_text(), re.S)) for kind in ("python", "text")
    )
    exec(code.replace('target = "cuda"', f"target = {gpu!r}"), {})
    assert capsys.readouterr().out == shown
