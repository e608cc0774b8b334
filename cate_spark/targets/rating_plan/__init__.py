"""The target that keeps an insurer's filed rating plan, and learns whose reports are worth their price."""
