"""What a run shows: the console and the HTML report."""
