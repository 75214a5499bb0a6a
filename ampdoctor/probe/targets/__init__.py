"""The programs that run a recipe or a notebook under the probe. The runner starts the `run_` files by path."""
