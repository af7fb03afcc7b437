"""Users' scripts and Paddle's test files, run unedited."""
