"""Hugging Face Transformers. Only `attention` imports it, and only once a model of theirs is met."""
