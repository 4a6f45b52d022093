"""What a language model needs beside its Plan. It travels as the Plan's metadata, in saved files and in the cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from tilewright.errors import Error
from tilewright.runtime import records

_FORMAT, _VERSION = "language model", 1


@dataclass(frozen=True)
class Vocabulary:
    end_tokens: tuple[int, ...] = ()
    tokenizer: bytes = b""
    """The content of a tokenizer.json."""
    problem: str = ""
    """Why there is no tokenizer."""
    template: str = ""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """For the template, by names such as `bos_token`."""


@dataclass(frozen=True)
class Description:
    architecture: str
    vocabulary_size: int
    context: int
    vocabulary: Vocabulary

    def encode(self) -> bytes:
        return records.encode({"format": _FORMAT, "version": _VERSION, **asdict(self)})

    @staticmethod
    def decode(metadata: bytes) -> Description:
        try:
            fields = records.decode(metadata)
            form, version = fields.pop("format"), fields.pop("version")
            if (form, version) != (_FORMAT, _VERSION):
                raise Error(
                    f"it holds a {form} of version {version}, and this release reads {_VERSION}; upgrade Tilewright"
                )
            return Description(**fields | {"vocabulary": Vocabulary(**fields["vocabulary"])})
        except (AttributeError, LookupError, TypeError, ValueError):
            raise Error("the file is damaged: its description of a language model can't be read") from None
