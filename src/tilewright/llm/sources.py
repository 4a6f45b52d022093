"""Finds the files of a model: a GGUF file, a folder in Hugging Face's layout, or either of them on the Hub."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.parsing import parse_json

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SPECIAL_TOKENS = "special_tokens_map.json"
_OPTIONAL = (GENERATION_CONFIG, SPECIAL_TOKENS, TEMPLATE, TOKENIZER_CONFIG, TOKENIZER)
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(/(?P<file>[^\\]+\.gguf))?")
_REFUSALS = (403, 404)
"""What the Hub and its mirrors answer for a file that a repository lacks."""


@dataclass(frozen=True)
class Files:
    main: Path
    """The GGUF file, or config.json."""
    shards: tuple[str, ...] = ()
    """The names of the safetensors files beside config.json."""
    others: tuple[str, ...] = ()
    """Those of all else that is read there."""

    @property
    def is_gguf(self) -> bool:
        return not self.shards


def find_files(source: str | os.PathLike[str]) -> Files:
    path = Path(as_path(source))
    if os.path.isdir(path):
        return _in_folder(path.absolute())
    if os.path.isfile(path):
        if path.suffix in (".safetensors", ".json"):
            raise Error(f"'{path}' is only one part of a model; give the folder that holds it and {CONFIG}")
        return Files(path.absolute())
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or name["repository"].endswith(".gguf"):
        raise Error(f"there is no file or folder '{path}'")
    return _from_hub(name["repository"], name["file"])


def read_json(path: Path) -> dict[str, object]:
    try:
        document = parse_json(path.read_bytes())
    except OSError as error:
        raise Error(f"can't read '{path}': {error.strerror or error}") from None
    except ValueError as error:
        raise Error(f"'{path}' is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise Error(f"'{path}' must hold a JSON object")
    return document


def _in_folder(folder: Path) -> Files:
    if not (folder / CONFIG).is_file():
        found = sorted(file.name for file in folder.glob("*.gguf"))
        hint = f"; to use a GGUF file, name it: '{folder / found[0]}'" if found else ""
        raise Error(f"the folder '{folder}' has no {CONFIG}{hint}")
    others = tuple(name for name in _OPTIONAL if (folder / name).is_file())
    if (folder / WEIGHTS).is_file():
        return Files(folder / CONFIG, (WEIGHTS,), others)
    if not (folder / INDEX).is_file():
        raise Error(f"the folder '{folder}' has no {WEIGHTS} and no {INDEX}; weights are read from safetensors only")
    shards = _shards(folder / INDEX)
    for name in shards:
        if not (folder / name).is_file():
            raise Error(f"the shard '{folder / name}' is missing")
    return Files(folder / CONFIG, shards, (*others, INDEX))


def _shards(index: Path) -> tuple[str, ...]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise Error(f"'{index}' has no weight_map")
    for name in homes.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\\0]+\.safetensors", name):
            raise Error(f"'{index}' names the shard {name!r}, which is not a safetensors file of the same folder")
    return tuple(sorted(set(homes.values())))


def _from_hub(repository: str, file: str | None) -> Files:
    """What the Hub's cache has whole is used with no request."""
    import huggingface_hub

    try:
        cached = _cached(huggingface_hub.try_to_load_from_cache(repository, file or CONFIG))
    except ValueError:
        raise Error(f"there is no file or folder '{repository}', and it is no name of a model on the Hub") from None
    if cached is not None and (cached.is_gguf or {TOKENIZER, TOKENIZER_CONFIG} <= set(cached.others)):
        return cached
    try:
        return Files(_download(repository, file)) if file else _in_folder(_download_folder(repository))
    except _DownloadError as error:
        if cached is not None:
            return cached
        name = f"{repository}/{file}" if file else repository
        raise Error(f"there is no file or folder '{name}', and the Hub didn't give {error}") from None


def _cached(path: object) -> Files | None:
    if not isinstance(path, str):
        return None
    try:
        return Files(Path(path)) if path.endswith(".gguf") else _in_folder(Path(path).parent)
    except Error:
        return None


class _DownloadError(Exception):
    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(f"its {name}: {' '.join(str(error).split())}")
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        self.is_absent = any(response is not None and response.status_code in _REFUSALS for response in responses)


def _download(repository: str, name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the errors of its HTTP library, which differs between releases, share no base
        raise _DownloadError(name, error) from None


def _download_if_present(repository: str, name: str) -> Path | None:
    try:
        return _download(repository, name)
    except _DownloadError as error:
        if error.is_absent:
            return None
        raise


def _download_folder(repository: str) -> Path:
    folder = _download(repository, CONFIG).parent
    for name in _OPTIONAL:
        _download_if_present(repository, name)
    if _download_if_present(repository, WEIGHTS) is None:
        for name in _shards(_download(repository, INDEX)):
            _download(repository, name)
    return folder
