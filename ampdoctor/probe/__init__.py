"""The side that runs in the script's process. It records facts and judges nothing."""
