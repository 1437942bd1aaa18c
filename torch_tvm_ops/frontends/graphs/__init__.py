"""What serves every front end whose source becomes a graph."""
