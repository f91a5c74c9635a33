"""What Sidelight is compared with. Each peer library is imported by the function that uses it."""
