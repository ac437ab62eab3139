"""What the router, the ledger and the experts all use."""
