"""Drives the `shardc` command in a scratch folder."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from sharding.bundle import open_bundle
from sharding.frontends.fit import open_weights
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.pipeline import load_pipeline

from . import checkpoints
from .measuring import Finished, execute

SHARDC = Path(sys.executable).with_name("shardc")
TEXT = "The river ran past the old mill, where the miller's daughter kept a book of every boat that went by. "


@dataclass(frozen=True)
class Speed:
    prefill: float  # tokens a second, over all rows
    decode: float
    tokens: list[int]  # the first row's new ones


@dataclass(frozen=True)
class Export:
    """A config, with a bundle and a compile cache of its own."""

    folder: Path
    launcher: tuple[object, ...] = ()
    program: tuple[object, ...] = (SHARDC,)

    def under_torchrun(self, processes: int) -> "Export":
        self.again()
        options = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", processes, "--no-python")
        return Export(self.folder, (SHARDC.with_name("torchrun"), *options))

    def on_one_core(self) -> "Export":
        self.again()
        return Export(self.folder, ("taskset", "--cpu-list", min(os.sched_getaffinity(0))))

    def with_a_core_each(self, processes: int) -> "Export":
        """Under torchrun, with each process bound to a core of its own."""
        cores = " ".join(map(str, sorted(os.sched_getaffinity(0))))
        bind = ("bash", "-c", f'cores=({cores}); exec taskset --cpu-list "${{cores[LOCAL_RANK]}}" "$@"', "-")
        return Export(self.folder, (*self.under_torchrun(processes).launcher, *bind))

    def _shardc(self, *args: object, watch_memory: bool = True) -> Finished:
        env = {"SHARDC_CACHE": str(self.folder / "cache")}
        return execute(*self.launcher, *self.program, *args, "--json", watch_memory=watch_memory, env=env)

    def plan(self) -> Finished:
        return self._shardc("plan", self.folder / "config.yaml")

    def bench(self) -> Finished:
        return self._shardc("bench", self.folder / "bundle", watch_memory=False)

    def cold(self) -> Finished:
        self._shardc("cache", "--clear")
        return self.again()

    def again(self) -> Finished:
        return self._shardc("export", self.folder / "config.yaml", "-o", self.folder / "bundle")

    def run_with(self, *flags: object, watch_memory: bool = False) -> Finished:
        if not (self.folder / "bundle").exists():
            self.again()
        return self._shardc("run", self.folder / "bundle", *flags, watch_memory=watch_memory)

    def run(self, prompt: list[int], new_tokens: int, rows: int = 1, watch_memory: bool = False) -> Finished:
        # Rotated, so that no row shares another's pages.
        prompts = [f"--tokens={','.join(map(str, prompt[row:] + prompt[:row]))}" for row in range(rows)]
        return self.run_with(
            *prompts, "--max-new-tokens", new_tokens, "--ignore-eos", watch_memory=watch_memory
        )

    @contextmanager
    def stepping(self) -> Iterator[Callable[[int], float]]:
        """Loaded here. It gives the milliseconds of a step over so many tokens of one row, all wanted."""
        from tests.support.stepping import flat_inputs

        self.again()
        bundle, pages = open_bundle(self.folder / "bundle"), np.arange(16)
        with load_pipeline(bundle, open_weights(bundle, None), {}, PoolSizes(len(pages))) as pipeline:

            def step(tokens: int) -> float:
                inputs, began = (
                    flat_inputs([np.arange(256)], [128], [tokens], [pages], kept=[]),
                    time.perf_counter(),
                )
                pipeline.submit("step", inputs).result()
                return 1000 * (time.perf_counter() - began)

            yield step

    def generate(self, prompt: list[int], new_tokens: int, rows: int = 1) -> Speed:
        result = json.loads(self.run(prompt, new_tokens, rows).stdout)
        prefill = rows * len(prompt) / result["prefill_seconds"]
        return Speed(prefill, result["decode_tokens_per_second"], result["tokens"][0])


@dataclass(frozen=True)
class Model:
    name: str
    size: str
    gguf_kind: str
    source: Path  # in bfloat16
    checkpoint: Path


class Workbench:
    def __init__(self, scratch: Path, repeats: int) -> None:
        self.repeats = repeats
        self._scratch = scratch
        self._exports: dict[str, Export] = {}
        self._small_models: dict[str, Path] = {}

    @cached_property
    def smollm2(self) -> Path:
        return checkpoints.smollm2()

    @cached_property
    def sizes(self) -> dict[str, Path]:
        return {"135M": self.smollm2, "1B": checkpoints.llama_1b(self.new_folder())}

    @cached_property
    def models(self) -> list[Model]:
        """Both sizes in both formats."""
        return [
            Model(
                f"{size} {name}",
                size,
                kind,
                source,
                source if kind == "BF16" else checkpoints.as_int4(source, self.new_folder()),
            )
            for size, source in self.sizes.items()
            for name, kind in (("bf16", "BF16"), ("4-bit", "Q4_0"))
        ]

    def small_model(self, kind: str) -> Path:
        """One of `checkpoints.SMALL`, with random weights and SmolLM2's tokenizer."""
        if kind not in self._small_models:
            model_type, settings = checkpoints.SMALL[kind]
            self._small_models[kind] = checkpoints.random_of_type(model_type, self.new_folder(), **settings)
            shutil.copy(self.smollm2 / "tokenizer.json", self._small_models[kind])
        return self._small_models[kind]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def prompt(self, length: int) -> list[int]:
        return Tokenizer.from_file(str(self.smollm2 / "tokenizer.json")).encode(TEXT * length).ids[:length]

    def export(
        self,
        weights: Path | str | None = None,
        pipeline: int = 1,
        tensor: int = 1,
        settings: dict | None = None,
        **limits: int,
    ) -> Export:
        """Of SmolLM2 unless `weights` are given. Equal configs share one bundle."""
        config = {
            "weights": str(weights or self.smollm2),
            "parallel": {"pipeline": pipeline, "tensor": tensor},
        }
        if "stages" in (settings or {}):
            del config["parallel"]
        text = json.dumps(config | (settings or {}) | ({"limits": limits} if limits else {}))
        if text not in self._exports:
            self._exports[text] = Export(self.new_folder())
            (self._exports[text].folder / "config.yaml").write_text(text)
        return self._exports[text]
