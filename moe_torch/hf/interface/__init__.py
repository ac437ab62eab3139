"""Our experts behind transformers' experts interface, in a model that is not converted."""
