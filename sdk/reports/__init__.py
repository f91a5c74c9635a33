"""HTML reports for runs and models, and the video overlay."""
