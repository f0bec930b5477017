"""What every layer shares: dtypes, layouts, operations, kinds of work and programs. No hardware."""
