"""Adapters that PEFT itself makes, with seeded weights."""

import warnings

import torch


@torch.no_grad()
def write_adapter(model, folder, seed=0, **settings):
    """Save one for the model, and give the model with it, unmerged."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
        generator = torch.Generator().manual_seed(seed)
        for parameter in (it for it in adapted.parameters() if it.requires_grad):
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
        adapted.save_pretrained(folder)
    return adapted.eval()
