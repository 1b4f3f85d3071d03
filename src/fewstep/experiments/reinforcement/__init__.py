"""The commands, for a run of reinforcement learning."""
