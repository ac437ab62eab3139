"""The experts' modules, and the forms that their weights can take."""
