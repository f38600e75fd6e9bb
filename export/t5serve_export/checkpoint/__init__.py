"""Find and read a checkpoint's config, weights and tokenizer."""
