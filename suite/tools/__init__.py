"""What is built on the gate: the self-test and its faults, history, bisect and the doctor."""
