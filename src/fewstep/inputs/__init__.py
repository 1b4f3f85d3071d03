"""The kinds of input. Each owns its reading, its options, its backbone, its saved record and its export."""
