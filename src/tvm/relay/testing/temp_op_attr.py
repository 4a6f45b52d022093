"""Changes an operator's attribute for the length of a `with` block."""

from __future__ import annotations

from tvm.relay._operator import get


class TempOpAttr:
    def __init__(self, op_name: str, attr_key: str, attr_value: object) -> None:
        self.op, self.attr_key, self.attr_value = get(op_name), attr_key, attr_value
        self.older_attr: object = None

    def __enter__(self) -> TempOpAttr:
        self.older_attr = self.op.get_attr(self.attr_key)
        self._replace(self.attr_value)
        return self

    def __exit__(self, *error: object) -> None:
        self._replace(self.older_attr)

    def _replace(self, value: object) -> None:
        self.op.reset_attr(self.attr_key)
        if value is not None:
            self.op.set_attr(self.attr_key, value)
