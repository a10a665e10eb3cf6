"""How fast a job is working: from what it reports, or from the card's own counters."""
