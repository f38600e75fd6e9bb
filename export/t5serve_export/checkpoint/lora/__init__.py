"""Merge a LoRA into a checkpoint's weights: from PEFT's folder, or from one file as diffusion users have them."""
