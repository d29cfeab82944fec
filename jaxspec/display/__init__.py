"""Tables, notebook pictures and progress bars. They take plain values, never models or plans."""
