"""From the code that users write to graphs."""
