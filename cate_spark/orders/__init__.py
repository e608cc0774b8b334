"""Orders to vendors: their table, ids and changes of state, the nightly cap, and the ledger that stores them."""
