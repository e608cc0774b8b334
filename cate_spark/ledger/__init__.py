"""Orders to vendors, their answers, the nightly cap, and the ledger that stores them."""
