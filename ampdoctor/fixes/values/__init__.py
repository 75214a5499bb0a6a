"""Follows an argument to where its value is set: a variable, a dict, a config file or a flag."""
