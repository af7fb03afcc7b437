"""What the suite asks of git. The user's repository is only ever read."""
