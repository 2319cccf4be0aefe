"""What outlasts the process: registrations and index snapshots."""
