"""Inner rules, which say how the weights change for one task. Each method has a file."""
