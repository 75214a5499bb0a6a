"""The built-in rules. A wheel holds them here; a checkout keeps them in its top-level `rules` folder."""

import os

_root = os.path.dirname(os.path.dirname(__path__[0]))
if not os.path.isdir(os.path.join(__path__[0], "scaler")):
    __path__.append(os.path.join(_root, "rules"))
