"""octad inside other programs. Each package here imports the program that it serves."""
