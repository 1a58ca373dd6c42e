"""Any model that transformers can run, traced from transformers' own modelling code."""
