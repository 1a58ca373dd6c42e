"""The small files that go with the weights: the tokenizer, the chat template and the settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharding.bundle.reading import Bundle
from sharding.theta import Theta
from sharding.theta.json_file import read_json_file

VOCABULARIES = (
    "sentencepiece.bpe.model",
    "source.spm",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)
TOOL_TEMPLATE = "tool_use.jinja"
_IN_SUBFOLDERS = {TOOL_TEMPLATE: f"additional_chat_templates/{TOOL_TEMPLATE}"}  # a bundle's folder is flat
TOKENIZER_NAMES = (
    *VOCABULARIES,
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "target.spm",
    "target_vocab.json",
    "tokenizer_config.json",
    TOOL_TEMPLATE,
)
_PROCESSOR_NAMES = ("chat_template.json", "preprocessor_config.json", "processor_config.json")
PROMPTS_FILE = "config_sentence_transformers.json"
# sentence-transformers takes the first that is there.
TRANSFORMER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
NAMES = tuple(
    sorted((*TOKENIZER_NAMES, *_PROCESSOR_NAMES, PROMPTS_FILE, *TRANSFORMER_FILES, "generation_config.json"))
)
_MAX_JSON_BYTES = 50_000_000


@dataclass(frozen=True)
class SideFiles:
    """Those of the checkpoint in use, or without one those that `pack` put into the bundle."""

    bundle: Bundle
    theta: Theta | None

    @property
    def location(self) -> str:
        return str(self.bundle.folder) if self.theta is None else self.theta.checkpoint.location

    def path(self, name: str) -> Path | None:
        if self.theta is not None:
            return self.theta.checkpoint.file(_IN_SUBFOLDERS.get(name, name))
        return next((self.bundle.checked(it) for it in self.bundle.manifest.files if it.name == name), None)

    def paths(self) -> dict[str, Path]:
        return {name: path for name in NAMES if (path := self.path(name))}

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.path(name)
        return read_json_file(path, str(path), _MAX_JSON_BYTES).data if path else {}
