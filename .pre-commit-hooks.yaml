- id: ampdoctor
  name: ampdoctor
  description: Run a training script for a few steps, and refuse a mixed-precision fault. Name the script in `args`.
  entry: ampdoctor check
  # The script needs its own libraries, so the hook runs in the active environment and gets none of its own.
  language: system
  pass_filenames: false
  files: \.(py|ipynb|ya?ml|json|toml)$
