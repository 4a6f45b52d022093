"""Names that C can use."""

import re

from tvm.error import InvalidValue


def sanitize_name(original_name: str) -> str:
    if not original_name:
        raise InvalidValue("a name can't be empty")
    return re.sub(r"[^A-Za-z0-9]", "_", original_name)
