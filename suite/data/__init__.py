"""Real data, read and checked before any rank starts."""
