"""What every layer shares: dtypes, layouts, errors and descriptions of work. No hardware."""
