"""Small helpers that every training script may call: what must be right, and nobody experiments on."""
