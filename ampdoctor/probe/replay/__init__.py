"""Repeats one forward and backward pass in fp32, op by op, beside the real one."""
