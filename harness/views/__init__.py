"""What a person reads: tables, progress and the report."""
