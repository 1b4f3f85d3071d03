"""Looking inside a learner, and telling methods apart."""
