"""What `doctor` looks at, and how it verifies control."""
