"""How a meta-gradient gets computed fast. Learners know nothing of it."""
