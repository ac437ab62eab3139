"""One run that finds every fault on a GPU and records every figure: ``make gpu``."""
