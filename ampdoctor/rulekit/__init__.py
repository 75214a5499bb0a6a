"""What a rule's author works with, and the evaluation of rules."""
