"""Reports for people, drawn from the JSON of a result."""
