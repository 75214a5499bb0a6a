"""What the probe knows about each library, attached when the script imports it."""
