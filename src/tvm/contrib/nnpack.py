"""NNPACK is not bound, as in a TVM that was built without it."""


def is_available() -> bool:
    return False
