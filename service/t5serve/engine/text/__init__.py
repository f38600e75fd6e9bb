"""From a request's texts to token ids."""
