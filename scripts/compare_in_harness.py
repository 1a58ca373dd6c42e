"""Runs in lm-evaluation-harness's environment, with `shardc` on PATH. See scripts/check-harness."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import lm_eval

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 2e-3  # of a sum of logprobs
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Iceland": "Reykjavík", "Kenya": "Nairobi"}
KINDS = {
    "multiple_choice": {"doc_to_choice": list(CAPITALS.values()), "metric_list": [{"metric": "acc"}]},
    "loglikelihood_rolling": {
        "doc_to_text": "",
        "doc_to_target": "{{city}} is the capital of {{country}}, and many people live there.",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "generate_until": {
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def responses(model: str, arguments: dict, **options: object) -> list:
    """Every logprob, greedy flag and text that the model gives, in order."""
    documents = datasets.Dataset.from_dict({"country": list(CAPITALS), "city": list(CAPITALS.values())})
    common = {
        "custom_dataset": lambda **_: {"test": documents},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_target": "city",
    }
    tasks = [{"task": kind, "output_type": kind, **common, **own} for kind, own in KINDS.items()]
    done = lm_eval.simple_evaluate(model, arguments, tasks, bootstrap_iters=0, **options)
    print(model, json.dumps(done["results"], default=str))
    answers = [it for kind in KINDS for sample in done["samples"][kind] for it in sample["filtered_resps"]]
    return [value for it in answers for value in (it if isinstance(it, tuple | list) else [it])]


def through_shardc(folder: Path) -> list:
    (folder / "plan.yaml").write_text(
        f"weights: hf://{MODEL}\nparallel: {{pipeline: 2}}\nlimits: {{batch: 16}}\n"
    )
    subprocess.run(["shardc", "export", folder / "plan.yaml", "-o", folder / "smol"], check=True)
    with subprocess.Popen(
        ["shardc", "serve", folder / "smol", "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(
                found[1] for line in server.stderr if (found := re.match(r"serving .* at (\S+)", line))
            )
            arguments = {"model": "smol", "tokenizer": MODEL, "base_url": f"{url}/completions"}
            return responses("local-completions", arguments | {"num_concurrent": 4}, batch_size=2)
        finally:
            server.terminate()


with tempfile.TemporaryDirectory() as scratch:
    ours = through_shardc(Path(scratch))
pairs = list(zip(ours, responses("hf", {"pretrained": MODEL, "dtype": "float32"}, device="cpu"), strict=True))
largest = max(abs(a - b) for a, b in pairs if isinstance(b, float))
differing = [(a, b) for a, b in pairs if not isinstance(b, float) and a != b]
print(f"{len(pairs)} values; logprobs differ by at most {largest:.1e}; other differences: {differing}")
sys.exit(bool(differing) or largest > TOLERANCE)
