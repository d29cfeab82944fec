"""Tables, notebook views and progress bars. They take plain values, never models or plans."""
