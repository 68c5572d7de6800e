"""Values as the records and scalars of a log's entries, and back."""
