"""The waterfall, which buys a basket, scores again, and buys more only where that could change the decision."""
