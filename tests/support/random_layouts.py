"""Valid configs that nobody would write."""

import itertools
import re


def random_layout(theta, layers, random):
    """Stages of random depths and widths, and a random rule for about half of the kinds of weight."""
    cuts = [0, *sorted(random.sample(range(1, layers), random.randrange(min(3, layers)))), layers]
    devices = itertools.count()
    stages = [
        {
            "layers": f"{start}-{stop - 1}",
            "devices": [next(devices) for _ in range(random.choice([1, 2, 3, 3]))],
        }
        for start, stop in itertools.pairwise(cuts)
    ]
    rules = {}
    for pattern, shape in {re.sub(r"\.\d+\.", ".*.", key): it.shape for key, it in theta.items()}.items():
        dims = [dim for dim, size in enumerate(shape) if size >= 6]
        if dims and "pooler" not in pattern and random.random() < 0.5:
            dim = random.choice(dims)
            parts = 2 if shape[dim] % 2 == 0 and random.random() < 0.3 else 1
            rules[pattern] = "replicate" if random.random() < 0.2 else {"split": dim, "parts": parts}
    return {"stages": stages, "rules": rules}
