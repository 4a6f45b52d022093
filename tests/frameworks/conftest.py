"""These tests need real frameworks, which tools/check-frameworks installs."""

import importlib.util
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
collect_ignore = [
    f"test_{name}.py" for name in ("mxnet", "oneflow", "tensorflow") if importlib.util.find_spec(name) is None
]
