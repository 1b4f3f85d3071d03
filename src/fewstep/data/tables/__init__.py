"""Tables: reading their files, typing their columns, and grouping their rows."""
