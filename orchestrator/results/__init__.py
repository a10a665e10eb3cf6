"""Reading results, wherever they are kept."""
