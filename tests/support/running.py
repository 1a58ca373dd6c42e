"""Running bundles from the command line, and holding their numbers against a reference."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import reference_model
from tests.support.cli import shardc


def assert_close(got, wanted, tolerance=1e-3):
    """Within a share of the largest wanted value."""
    assert got.shape == wanted.shape
    assert (got.double() - wanted.double()).abs().max() <= tolerance * wanted.double().abs().max()


def run_forward(bundle, inputs):
    given, taken = bundle.with_name("in.safetensors"), bundle.with_name("out.safetensors")
    save_file(inputs, given)
    result = shardc("run", bundle, "--inputs", given, "--outputs", taken)
    assert result.exit_code == 0, result.output
    return load_file(taken)


@torch.no_grad()
def assert_generates_as_transformers(bundle, reference, prompts, new_tokens=6, tolerance=1e-3):
    """Every generated step's logits, against those of transformers for the same tokens."""
    model = reference if isinstance(reference, torch.nn.Module) else reference_model(reference)
    taken = bundle.with_name("out.safetensors")
    rows = [word for prompt in prompts for word in ("--tokens", ",".join(map(str, prompt)))]
    result = shardc("run", bundle, *rows, "--max-new-tokens", new_tokens, "--ignore-eos", "--outputs", taken)
    assert result.exit_code == 0, result.output
    outputs = load_file(taken)
    assert outputs["tokens"].shape == (len(prompts), new_tokens)
    for prompt, tokens, logits in zip(prompts, outputs["tokens"], outputs["logits"], strict=True):
        row = torch.tensor([[*prompt, *tokens[:-1].tolist()]])
        if "longrope" in model.config.to_json_string():  # a later token changes the earlier ones' frequencies
            wanted = [model(row[:, : len(prompt) + step]).logits[0, -1] for step in range(new_tokens)]
        else:
            wanted = model(row, logits_to_keep=new_tokens).logits[0]
        for got, right in zip(logits, wanted, strict=True):
            assert_close(got, right, tolerance)


def prompts_of(*lengths, vocabulary=101):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, vocabulary, (length,), generator=generator).tolist() for length in lengths]
