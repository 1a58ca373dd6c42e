"""shardc's attention, experts and recurrences, in the places of transformers' own."""
