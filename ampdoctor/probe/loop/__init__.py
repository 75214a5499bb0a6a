"""Follows the training loop: autocast, backward, the scaler, optimizers, and when to stop."""
