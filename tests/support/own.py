"""Checkpoints and configs for the modules of the zoo."""

import torch
from safetensors.torch import save_model

from tests.support import zoo

X = {"x": {"shape": ["batch", "context", zoo.WIDTH], "dtype": "float32"}}
INPUTS = {
    "Skips": {
        "ids": {"shape": ["batch", "context"], "dtype": "int64"},
        "mask": {"shape": ["batch", "context"], "dtype": "bool"},
    }
}


def write_own(folder, name):
    """Save a seeded module of the zoo. Gives the module, and what a config says of it."""
    model = getattr(zoo, name)({}).eval()
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator) * 0.2
            tensor.copy_(noise.abs() + 0.5 if key.endswith("running_var") else noise)
    save_model(model, folder / "model.safetensors")
    described = {"factory": f"{zoo.__file__}:{name}", "layers": "blocks", "inputs": INPUTS.get(name, X)}
    return model, {"model": described, "limits": {"batch": 3, "context": 64}}


def own_inputs(name, batch, length):
    generator = torch.Generator().manual_seed(length)
    if name not in INPUTS:
        return {"x": torch.randn(batch, length, zoo.WIDTH, generator=generator)}
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1), generator=generator)
    return {"ids": torch.randint(37, (batch, length), generator=generator), "mask": mask}


@torch.no_grad()
def own_outputs(model, inputs):
    result = model(**inputs)
    if isinstance(result, tuple):
        return {f"output.{at}": tensor for at, tensor in enumerate(result)}
    return result if isinstance(result, dict) else {"output": result}
