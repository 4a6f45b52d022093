"""Small random changes to bytes, text, JSON and protobuf messages."""

import copy
import json
import math

INTEGERS = (
    0,
    1,
    2,
    3,
    7,
    33,
    65,
    127,
    255,
    4096,
    65535,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**40,
    2**63 - 1,
    -1,
    -2,
    -(2**63),
)
WORDS = (
    "",
    " ",
    "0",
    "-1",
    "1e999",
    "nan",
    "None",
    "()",
    "[[]]",
    "(1, -1)",
    "{1: 2}",
    "{[]: 0}",
    "float32x4",
    "handle",
)
WORDS += ("é", "²", "\0", "\n", "'", '"', "\\", "{}", "%s", "9" * 5000, "(" * 300, "-" * 3000 + "1", "x" * 70_000)
VALUES = (*INTEGERS, *WORDS, None, True, 0.5, math.inf, math.nan, 10**400, "\ud800", [], {}, [[]], [None], {"type": 1})
_DEEP = "@deep@"


def times(rng):
    return range(rng.choice((1, 1, 1, 2, 3, 6)))


def of_bytes(rng, content):
    """Favours the start, where headers are, and writes integers as a little-endian field would hold them."""
    data = bytearray(content)
    for _ in times(rng):
        at = rng.randrange(min(len(data), rng.choice((64, 512, 1 << 30))) + 1)
        length = rng.choice((1, 2, 4, 8, 8, 40))
        match rng.randrange(8):
            case 0 | 1 | 2:
                at -= at % rng.choice((1, 4))
                data[at : at + length] = (rng.choice(INTEGERS) % 256**length).to_bytes(length, "little")
            case 3 | 4 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 5:
                del data[at : rng.choice((at + length, len(data)))]
            case 6:
                data[at:at] = data[at : at + length] * rng.choice((1, 2, 1000))
            case _:
                data[at : at + length] = rng.randbytes(length)
    return bytes(data)


def of_text(rng, text, words=WORDS):
    start = rng.randrange(len(text) + 1)
    end = start + rng.choice((0, 1, 3, len(text)))
    return rng.choice((text[:start], "")) + rng.choice((*words, text[start:end] * 2)) + text[end:]


def _places(container):
    keys = list(container) if isinstance(container, dict) else range(len(container))
    for key in keys:
        yield container, key
        if isinstance(container[key], list | dict):
            yield from _places(container[key])


def of_tree(rng, document, values=VALUES):
    """Replaces, removes, repeats or nudges a few members of nested lists and dictionaries."""
    root = [copy.deepcopy(document)]
    places = list(_places(root))
    for _ in times(rng):
        (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
        try:
            old, borrowed = parent[key], other[other_key]
        except LookupError:
            continue
        match rng.randrange(8), old:
            case 0, _ if parent is not root:
                del parent[key]
            case 1, _:
                parent[key] = copy.deepcopy(borrowed)
            case 2, list():
                parent[key] = copy.deepcopy(old) * rng.choice((2, 30))
            case 2 | 3 | 4, int():
                parent[key] = rng.choice((old + 1, old - 1, -old, *INTEGERS))
            case 2 | 3 | 4, str():
                parent[key] = of_text(rng, old)
            case _:
                parent[key] = copy.deepcopy(rng.choice(values))
    return root[0]


def of_json(rng, document):
    """As UTF-8. Mostly still JSON, so that what reads the members is reached."""
    if rng.random() < 0.1:
        return of_bytes(rng, json.dumps(document).encode())
    depth = rng.choice((30, 350, 900, 100_000))
    text = json.dumps(of_tree(rng, document, (*VALUES, _DEEP, _DEEP, _DEEP)))
    return text.replace(json.dumps(_DEEP), "[" * depth + "]" * depth, 1).encode()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(inner)


def of_message(rng, message):
    """The bytes of a protobuf message with other values in a few fields."""
    message = copy.deepcopy(message)
    fields = list(_fields(message))
    texts = [x for parent, field in fields if isinstance(x := getattr(parent, field.name), str)]
    for _ in times(rng):
        parent, field = rng.choice(fields)
        old = getattr(parent, field.name)
        try:
            if rng.random() < 0.15 or hasattr(old, "ListFields"):
                parent.ClearField(field.name)
            elif not hasattr(old, "append"):
                setattr(parent, field.name, _like(rng, old, texts))
            elif old and rng.random() < 0.3:
                del old[rng.randrange(len(old))]
            elif old and (field.message_type or rng.random() < 0.3):
                old.append(rng.choice(old))
            elif old:
                old[rng.randrange(len(old))] = _like(rng, old[0], texts)
        except (TypeError, ValueError):  # the field can't hold that
            continue
    content = message.SerializeToString()
    return of_bytes(rng, content) if rng.random() < 0.2 else content


def _like(rng, old, texts):
    if isinstance(old, str):
        return rng.choice((of_text(rng, old), rng.choice(texts)))
    if isinstance(old, bytes):
        return of_bytes(rng, old)
    return rng.choice((old + 1, old - 1, rng.randrange(27), rng.choice(INTEGERS)))
