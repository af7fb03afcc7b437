"""What runs inside a rank or the reference."""
