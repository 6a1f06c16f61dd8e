"""Run a model's last product and its loss a few rows at a time, so that the logits never exist whole."""
