"""Building transformers' model without weights, and finding them in the checkpoint."""

PREPROCESSOR = "preprocessor_config.json"
