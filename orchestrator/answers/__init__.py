"""Pure analysis: from runs to points, intervals and the answer."""
