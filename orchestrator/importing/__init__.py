"""Reading other tools' power logs and sweep tables."""
