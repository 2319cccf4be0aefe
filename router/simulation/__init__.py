"""An engine model, and trace replay against it."""
