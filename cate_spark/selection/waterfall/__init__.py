"""The waterfall selector, which buys some data, rescores, and buys more only where it could change the decision."""
