"""Resumable jobs that explain a directory or a video, locally or on Ray."""
