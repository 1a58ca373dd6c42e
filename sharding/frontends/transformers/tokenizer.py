"""A tokenizer that transformers has to assemble, from vocabulary files."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from sharding.errors import InputError
from sharding.frontends.transformers.settings import quieten


def assembled_tokenizer(files: Mapping[str, Path], location: str) -> Any:
    """The `tokenizers.Tokenizer` that transformers makes of these files."""
    quieten()
    with tempfile.TemporaryDirectory(prefix="shardc-") as folder:
        for name, path in files.items():
            shutil.copyfile(path, Path(folder, name))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each tokenizer class fails in its own way
            cause = " ".join(str(error).replace(folder, location).split())[:300]
            raise InputError(
                f"transformers cannot load the tokenizer of {location}: {cause}",
                hint="give ids with --tokens",
            ) from None
    if not tokenizer.is_fast:
        raise InputError(
            f"the tokenizer of {location}, {type(tokenizer).__name__}, has no tokenizer.json form",
            hint="give ids with --tokens",
        )
    return tokenizer.backend_tokenizer
